"""The jobs that are made from a registered adapter."""

import json
from typing import Any

from fleet import submission
from fleet.accounts.models import User
from fleet.adapters.models import Adapter
from fleet.core.blobs import blob_path
from fleet.jobs.models import Artifact, Job
from gpufleet import jobfile, schemas
from gpufleet.spec import JobSpec
from gpufleet.trainer_config import MARGIN
from gpufleet.units import MIB, exact_size

_USE = ["python", "-P", "-m", "trainer.adapters.use"]
ANSWERS = "answers.json"


def submit(adapter: Adapter, spec: JobSpec, by: User, key: str = "") -> Job:
    """Submit a job as the adapter's owner, whoever asks: it runs with that owner's code and variables."""
    return submission.submit(adapter.job.owner, spec, key, by)


def continuing(
    adapter: Adapter, changes: dict[str, Any], file_names: dict[str, str] | None = None
) -> JobSpec:
    """Return the same job again, from the adapter's weights. By default its data comes in a new order."""
    job = adapter.job.spec
    settings = {"seed": (job["adapter"].get("seed", 0) + 1) % 2**31}
    if adapter.base_revision:
        settings["revision"] = adapter.base_revision
    settings |= changes | {"init_from": adapter.pk}
    others = {
        "name": f"{adapter.name.removesuffix(', continued')[:180]}, continued",
        "after": None,
        "file_names": job.get("file_names", {}) | (file_names or {}),
    }
    dotted = {f"adapter.{key}": value for key, value in settings.items()}
    return JobSpec.parse(jobfile.with_changes(job, dotted | others))


def merging(adapter: Adapter) -> JobSpec:
    return _using(adapter, "merge", [], {})


def trying(adapter: Adapter, prompt: str, max_new_tokens: int) -> JobSpec:
    """Return a job that prompts the adapter, on a card if it trained on one. The base is not quantised."""
    trained, resources = adapter.job, {}
    if trained.request["gpus"]:
        resources = {"gpus": 1, "gpu_types": trained.request["gpu_types"]}
        memory = schemas.Memory(**trained.memory) if trained.memory else None
        if (
            memory
            and memory.total_mb
            and trained.parsed.adapter
            and trained.parsed.adapter.quantize == "none"
        ):
            resources["vram"] = exact_size(int(MARGIN * (memory.weights_mb + 2 * memory.runtime_mb)))
    return _using(adapter, "try", [f"--prompt={prompt}", f"--max-new-tokens={max_new_tokens}"], resources)


def surroundings_of(adapter: Adapter) -> dict[str, Any]:
    """Return the keys that place a job as the adapter's own was, with the same files and packages."""
    trained = adapter.job
    place = {name: trained.request.get(name) for name in ("node", "exclude")}
    place["labels"] = trained.parsed.resources.labels if trained.parsed.resources else {}
    environment = trained.spec.get("environment")
    if environment and trained.parsed.environment and trained.parsed.environment.recipe:
        environment = {"inherit": True, **environment}
    same = ("project", "env", "secrets", "datasets", "code", "workdir", "setup")
    return {key: trained.spec.get(key) for key in same} | {
        "environment": environment,
        "notify": [],
        "resources": {"cpus": min(2, trained.request["cpus"]), **place},
    }


def _using(adapter: Adapter, action: str, options: list[str], resources: dict[str, Any]) -> JobSpec:
    """Return a job that gets the adapter as its parent's output, and is placed as that parent was."""
    job = surroundings_of(adapter)
    job["resources"] |= {"labels": adapter.job.request["labels"], **resources}
    command = [*_USE, action, adapter.job_id, *options]
    return JobSpec.parse(
        job | {"name": f"{action} {adapter.name}"[:200], "command": command, "after": [adapter.job_id]}
    )


def is_a_try(job: Job) -> bool:
    command = job.spec.get("command")
    return isinstance(command, list) and command[: len(_USE) + 1] == [*_USE, "try"]


def answers_of(job: Job) -> dict[str, str] | None:
    """Return the prompt of a try that has succeeded, with what the base and the adapter said."""
    file = Artifact.objects.filter(launch__attempts__job=job, path=ANSWERS, size_bytes__lt=MIB).last()
    try:
        return dict(json.loads(blob_path(file.sha256).read_bytes())) if file and is_a_try(job) else None
    except (ValueError, TypeError):
        return None
