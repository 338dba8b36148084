"""A LoRA fine-tune. `fleet.adapters` sizes it, checks its data, and registers its result."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from django.db.models import Q

from fleet.adapters import data_files, examples, memory_estimates, registry, sizing
from fleet.adapters.models import Adapter
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.to_scheduler import CURRENT_TRAINER
from fleet.inventory.models import Gpu, Node
from fleet.jobs.kind import JobKind, Sized
from fleet.jobs.models import Artifact, Attempt, Job, Launch, Sweep
from fleet.jobs.sharing import Sharing
from fleet.jobs.storage import artifacts
from fleet.kinds.ddp import older_worker_notes, trainer_labels
from fleet.planning.resource_requests import Hardware
from gpufleet import describe, schemas, trainer_versions
from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec
from gpufleet.spec import JobSpec
from gpufleet.states import Reason

_SHARED = {"project", "code", "workdir", "env", "secrets", "environment", "resources", "preemptible", "grace"}


def _newer_settings(spec: JobSpec) -> list[str]:
    accumulates = bool(spec.trains_in_parallel and spec.adapter and spec.adapter.gradient_accumulation > 1)
    return (
        trainer_versions.newer_settings(spec.adapter)
        + ["gradient_accumulation on several cards"] * accumulates
    )


def _as_sized(settings: AdapterSpec, memory: schemas.Memory, is_automatic: bool) -> dict[str, Any]:
    """Return the settings that hold the trainer to the layout that its job was sized for."""
    if memory.layout and memory.layout.kind == "sharded":
        return {"shard": True}
    if settings.offload != "auto" or settings.shard is True:
        return {}
    if memory.layout:
        return {"offload": "disk" if memory.layout.gpus and not memory.layout.ram_mb else "ram"}
    return {"offload": "none"} if is_automatic and memory.total_mb and not memory.choice else {}


class Kind(JobKind):
    name_is_public, sizes_itself, panel = True, True, "dashboard/_examples_panel.html"
    keeps_workdir = saves_shards = False
    upload_settings = tuple(f"adapter__{setting}" for setting in FILE_SETTINGS)
    keeps_results = Q(adapter__isnull=False)

    def default_name(self, spec: JobSpec) -> str:
        assert spec.adapter
        model = spec.adapter.base_model.rstrip("/").rpartition("/")[2][:150]
        return model if spec.sweep else f"{model}-r{spec.adapter.rank}"

    def check(self, job: Job) -> None:
        if job.parsed.adapter and job.parsed.adapter.init_from:
            registry.check_start(job.owner, job.parsed.adapter)

    def check_uploads(self, job: Job) -> None:
        data_files.check(job.owner, job.parsed)

    def required_labels(self, spec: JobSpec) -> list[str]:
        return trainer_labels(spec) + [CURRENT_TRAINER] * bool(_newer_settings(spec))

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], float | None]:
        settings = spec.adapter
        assert settings
        # A pair takes several times as long as an example, so the two methods' times are learned apart.
        method = "dpo-adapter" if settings.method == "dpo" else "adapter"
        command = f"{method}:{settings.base_model.strip('/').replace('/', ':')}"
        return (command,), settings.steps and settings.steps * settings.samples_per_step

    def size(self, job: Job, asked: Sized) -> Sized:
        sized = memory_estimates.size(job, Hardware.of(load_fleet()))
        sized.notes[:0] = [] if sized.request.gpus else [describe.on_cpu(job.spec)]
        newer = _newer_settings(job.parsed)
        sized.notes += older_worker_notes(newer + trainer_versions.newer_ddp_settings(job.parsed.ddp))
        return sized

    def preview_fields(self, job: Job) -> dict[str, Any]:
        layouts = sizing.compared(job, Hardware.of(load_fleet()))
        rough = " Until then, the ways to hold its base go by the model's name." * bool(layouts)
        if layouts and all(one.obstacle for one in layouts):
            rough += " By those it fits in no way, so it may be refused then."
        notes = [] if job.memory else [f"Once it is submitted, a node estimates its memory.{rough}"]
        return {"on_cpu": not job.request["gpus"], "notes": notes, "layouts": layouts}

    def before_saving(self, job: Job) -> None:
        memory_estimates.save_for(job)

    def before_planning(self) -> bool:
        return memory_estimates.advance()

    def leaves_size_open(self, job: Job) -> bool:
        """Tell whether it must await its estimate, which on several cards also decides on shards."""
        spec = job.parsed
        may_shard = spec.trains_in_parallel and not spec.ddp and spec.adapter and spec.adapter.shard == "auto"
        return sizing.is_automatic(job) or bool(may_shard and sizing.may_be_split(job))

    def sharing(self, job: Job) -> Sharing | None:
        spec = job.parsed
        if spec.adapter is None or spec.trains_in_parallel or job.request["nodes"] > 1:
            return None
        parts = [job.owner_id, job.priority, spec.all_datasets, spec.model_dump(mode="json", include=_SHARED)]
        parts += [spec.setup] * bool(spec.setup)
        parts += [spec.adapter.base, job.request["gpus"], spec.adapter.share_base or job.pk]
        memory = schemas.Memory(**job.memory) if job.memory else None
        layout = memory and memory.layout
        parts += [layout.kind] if layout else []
        return Sharing(
            key=hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest(),
            memory=memory,
            automatic=sizing.is_automatic(job),
            schedule=spec.adapter.schedule,
            trainer_version=trainer_versions.CURRENT if layout else trainer_versions.needed_by(spec.adapter),
        )

    def on_claim(self, launch: Launch) -> str:
        flaw = "which ignores tools, reasoning, history, weights and labels in rows, and sends no examples"
        is_old = trainer_versions.reported_in(launch.node.facts) == trainer_versions.FIRST
        return f"{launch.node} has an older trainer, {flaw}. An admin can upgrade it." * is_old

    def spec_for(self, job: Job, node: Node) -> dict[str, Any]:
        settings = job.parsed.adapter
        assert settings
        given = trainer_versions.without_unused(job.spec["adapter"], settings)
        if trainer_versions.reported_in(node.facts) == trainer_versions.FIRST and settings.format == "auto":
            given |= data_files.format_by_name(settings, job.parsed.file_names)
        if trainer_versions.reported_in(node.facts) > trainer_versions.FIRST and job.memory:
            given |= _as_sized(settings, schemas.Memory(**job.memory), sizing.is_automatic(job))
        return super().spec_for(job, node) | {"adapter": given}

    def inputs(self, job: Job) -> Mapping[str, Sequence[Artifact]]:
        start = job.parsed.adapter and job.parsed.adapter.init_from
        return {"adapter": list(artifacts.outputs_of(Job.objects.filter(adapter=start)))} if start else {}

    def flaw_in_results(self, launch: Launch) -> tuple[Reason, str] | None:
        return (Reason.BAD_ADAPTER, flaw) if (flaw := registry.flaw_in(launch)) else None

    def on_success(self, attempt: Attempt) -> tuple[Reason, str]:
        stopped_early, detail = registry.register(attempt)
        return Reason.STOPPED_EARLY if stopped_early else Reason(attempt.reason), detail

    def api_fields(self, jobs: Sequence[Job], gpus: Mapping[int, list[Gpu]]) -> dict[int, dict[str, Any]]:
        ids = dict(Adapter.objects.filter(job__in=jobs).values_list("job", "pk"))
        return {job.pk: {"adapter_id": ids.get(job.pk), "on_cpu": not job.request["gpus"]} for job in jobs}

    def amend_standings(self, sweep: Sweep, standings: Mapping[int, schemas.Standing]) -> None:
        """Link each job to its adapter. With `keep: best`, rank it by its best weights, not its last."""
        best = dict(Attempt.objects.filter(job__sweep=sweep).values_list("job", "metrics__best"))
        jobs = sweep.jobs.values_list("pk", "adapter", "adapter__val_loss", "spec__adapter__keep")
        for pk, adapter_id, kept_loss, keep in jobs:
            standings[pk].adapter_id = adapter_id
            if keep == "best":
                kept = {} if kept_loss is None else {"val_loss": kept_loss}
                standings[pk].metrics |= (best.get(pk) or {}) | kept
                standings[pk].non_finite = [
                    one for one in standings[pk].non_finite if one not in standings[pk].metrics
                ]

    def files_shown(self, job: Job) -> list[tuple[str, str]]:
        labels = {"dataset": "Data", "eval_dataset": "Validates on", "chat_template": "Chat template"}
        given, names = job.spec.get("adapter", {}), job.spec.get("file_names", {})
        return [(label, describe.setting(given[key], names)) for key, label in labels.items() if key in given]

    def panel_context(self, job: Job) -> dict[str, Any]:
        """Pick its first example, or both sides of its first pair."""
        data = examples.preview_of(job)
        first = data.examples[: 2 if data.examples[0].side else 1] if data and data.examples else []
        return {"data": data, "first_examples": first, "why_no_examples": examples.why_none(job)}
