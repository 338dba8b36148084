"""Registering the adapter that a job trained, and handing it out."""

import zipfile
from collections.abc import Iterator
from typing import Any

from fleet import news
from fleet.adapters.checks import flaw_in_weights
from fleet.adapters.models import Adapter
from fleet.jobs import streams
from fleet.jobs.models import Artifact, Attempt, Launch
from fleet.web.files import blob_path
from gpufleet.units import MIB

WEIGHTS, CONFIG, SUMMARY = "adapter_model.safetensors", "adapter_config.json", "training.json"


def _outputs(launch: Launch) -> dict[str, Artifact]:
    return {file.path: file for file in launch.artifacts.filter(area="output")}


def _read_json(file: Artifact | None) -> dict[str, Any] | None:
    return (
        streams.parse_point(blob_path(file.sha256).read_bytes()) if file and file.size_bytes < MIB else None
    )


def flaw_in(launch: Launch) -> str:
    """Why the launch's output is no usable adapter; empty if it is one."""
    files = _outputs(launch)
    if WEIGHTS not in files:
        flaw = f"it wrote no {WEIGHTS}"
    elif not _read_json(files.get(CONFIG)):
        flaw = f"it wrote no valid {CONFIG}"
    elif flaw := flaw_in_weights(blob_path(files[WEIGHTS].sha256)):
        flaw = f"{WEIGHTS} {flaw}"
    return flaw and f"Training exited 0, but {flaw}. Nothing was registered."


def register(attempt: Attempt) -> None:
    """For an attempt whose output has passed `flaw_in`."""
    files = _outputs(attempt.launches.get(rank=0))
    summary = _read_json(files.get(SUMMARY)) or {}
    settings = attempt.job.parsed.adapter
    assert settings
    steps = streams.number(summary, "steps")
    Adapter.objects.create(
        job=attempt.job,
        weights=files[WEIGHTS],
        name=attempt.job.name,
        base_model=settings.base_model,
        rank=settings.rank,
        steps=int(steps) if steps and 0 < steps < 2**31 else None,
        first_loss=streams.number(summary, "first_loss"),
        last_loss=streams.number(summary, "last_loss"),
    )
    news.changed("adapters")


class _Pipe:
    """Collects what zipfile writes. It can't seek, which makes zipfile stream."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []

    def write(self, data: bytes) -> int:
        self._blocks.append(data)
        return len(data)

    def flush(self) -> None:
        pass

    def close(self) -> None:
        pass

    def take(self) -> bytes:
        data, self._blocks = b"".join(self._blocks), []
        return data


def zip_of(adapter: Adapter) -> Iterator[bytes]:
    files = _outputs(adapter.weights.launch)

    def blocks() -> Iterator[bytes]:
        pipe = _Pipe()
        with zipfile.ZipFile(pipe, "w") as archive:
            for path, file in files.items():
                entry = zipfile.ZipInfo(path, adapter.created_at.timetuple()[:6])
                entry.file_size, entry.external_attr = file.size_bytes, 0o644 << 16
                with blob_path(file.sha256).open("rb") as source, archive.open(entry, "w") as target:
                    while block := source.read(MIB):
                        target.write(block)
                        yield pipe.take()
        yield pipe.take()

    return blocks()
