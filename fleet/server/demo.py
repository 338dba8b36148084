"""The demo: a few simulated nodes, a short real fine-tune, and enough light jobs to make a queue."""

import json
import time
from collections.abc import Iterator
from typing import Any

from django.conf import settings

from fleet import submission
from fleet.accounts.models import User
from fleet.core import blobs
from fleet.inventory.models import Node
from fleet.jobs.models import Job, Upload
from fleet.jobs.models.jobs import ACTIVE
from fleet.server.local_workers import LocalWorkers
from gpufleet.errors import UserError
from gpufleet.spec import UPLOAD_PREFIX, JobSpec
from gpufleet.states import JobState

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROJECT = "demo"
NODES = {
    "sim-server": {"simulate": "a100:81920,a100:81920", "cpus": 16},
    "sim-desktop": {"simulate": "rtx-4090:24564,rtx-3090:24576", "cpus": 8},
    "sim-jetson": {"simulate": "jetson-orin:8192:unified", "cpus": 4},
}
# Name, seconds, resources. The first is short, so that there is soon a finished run to estimate from.
_LIGHT_JOBS: list[tuple[str, int, dict[str, Any]]] = [
    ("smoke-test", 4, {"vram": "2GiB"}),
    ("pretrain-small", 150, {"gpus": 2, "gpu_types": ["a100"]}),
    ("segment-scans", 70, {"vram": "14GiB"}),
    ("embed-corpus", 90, {"vram": "9GiB"}),
    ("edge-benchmark", 110, {"vram": "3GiB", "node": "sim-jetson"}),
    ("distil-teacher", 100, {"vram": "48GiB"}),
    ("ablation-a", 60, {"gpus": 1}),
    ("ablation-b", 60, {"gpus": 1}),
    ("ablation-c", 60, {"gpus": 1}),
    ("evaluate", 80, {"vram": "20GiB"}),
]
_PRETEND = """for step in $(seq "$1"); do
  sleep 1
  echo "Pretending to work: step $step of $1"
  echo "{\\"step\\": $step, \\"total_steps\\": $1}" >> "$GPUFLEET_METRICS_FILE"
done"""


def add_nodes(workers: LocalWorkers) -> None:
    for name, offered in NODES.items():
        workers.add(settings.HOME / "simulated" / name, name, **offered)


def examples() -> Iterator[dict[str, str]]:
    """Yield questions about a made-up lab, with answers in one style that a small model learns quickly."""
    for job in range(1, 61):
        cards, hours, size = 1 + job % 4, 2 + job * 7 % 9, 4 + job * 5 % 17
        yield {
            "question": f"Job {job} used {cards} cards for {hours} hours. What did it cost?",
            "answer": f"Fleet log: {cards} x {hours} = {cards * hours} card-hours. Over.",
        }
        yield {
            "question": f"Job {job} takes {size} GiB of a 24 GiB card. What is left?",
            "answer": f"Fleet log: 24 - {size} = {24 - size} GiB free. Over.",
        }


def run(admin: User, url: str) -> None:
    if Job.objects.filter(project__name=PROJECT, state__in=ACTIVE).exists():
        return _say("its jobs from the last start are still going.")
    deadline, online = time.monotonic() + 60, Node.objects.filter(name__in=NODES, online=True)
    while online.count() < len(NODES) and time.monotonic() < deadline:
        time.sleep(0.2)
    fine_tune = _submit(admin, _fine_tune(admin))
    for name, seconds, resources in _LIGHT_JOBS:
        command = ["sh", "-c", _PRETEND, "pretend", seconds]
        _submit(admin, {"name": name, "command": command, "resources": resources})
    if fine_tune is None:
        return None
    _say(f"{len(NODES)} simulated nodes have joined, and jobs on them run on this machine's CPU.")
    _say(f"job {fine_tune.pk} is a real fine-tune of {MODEL}: {url}{fine_tune.get_absolute_url()}")
    while fine_tune.active:
        time.sleep(0.5)
        fine_tune.refresh_from_db()
    if fine_tune.state == JobState.SUCCEEDED:
        losses = f"{fine_tune.adapter.first_loss:.2f} to {fine_tune.adapter.last_loss:.2f}"
        return _say(f"the adapter is ready, and its loss fell from {losses}: {url}/adapters")
    return _say(
        f"the fine-tune {fine_tune.state}. That step needs the model {MODEL}, a 270 MB download from "
        f"huggingface.co; the rest of the demo carries on without it. {fine_tune.detail}"
    )


def _fine_tune(admin: User) -> dict[str, Any]:
    rows = (f"{json.dumps(example)}\n".encode() for example in examples())
    with blobs.received(rows) as (file, sha256, size):
        blobs.keep(file, sha256)
    Upload.register(sha256, size, admin)
    training = {"steps": 24, "batch_size": 2, "max_length": 96, "lr": 1e-3, "rank": 8}
    return {
        "name": "first-adapter",
        "kind": "adapter",
        "adapter": {"base_model": MODEL, "dataset": UPLOAD_PREFIX + sha256, **training},
        "resources": {"vram": "4GiB", "cpus": 2, "node": "sim-desktop"},
    }


def _submit(admin: User, job: dict[str, Any]) -> Job | None:
    try:
        return submission.submit(admin, JobSpec.parse({**job, "project": PROJECT}))
    except UserError as error:
        _say(f"{job['name']} was left out. {error}")
        return None


def _say(text: str) -> None:
    print(f"Demo: {text}", flush=True)
