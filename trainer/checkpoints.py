"""Checkpoints: one folder each, whose manifest is written last.

A worker sends each folder that has a manifest to the server while the job runs.
"""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

MANIFEST = "manifest.json"
FORMAT = 1


@contextlib.contextmanager
def writing(top: Path, step: int, state: dict[str, Any]) -> Iterator[Path]:
    """Yield an empty folder to fill. Then write its manifest with `state`, and delete older checkpoints."""
    folder = top / f"step-{step:09}"
    partial = top / f".{folder.name}.partial"
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    yield partial
    sizes = {}
    for path in partial.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
        sizes[path.name] = path.stat().st_size
    with (partial / MANIFEST).open("w") as manifest:
        json.dump({"format": FORMAT, "files": sizes, "state": state}, manifest)
        manifest.flush()
        os.fsync(manifest.fileno())
    if _state_of(folder) is None:
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    for older in (*top.glob("step-*"), *top.glob(".step-*.partial")):
        if older != folder:
            (older / MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(older, ignore_errors=True)


def latest(top: Path) -> tuple[Path, dict[str, Any]] | None:
    """Return the newest complete checkpoint's folder and state, or None."""
    for folder in sorted(top.glob("step-*"), reverse=True):
        if (state := _state_of(folder)) is not None:
            return folder, state
    return None


def _state_of(folder: Path) -> dict[str, Any] | None:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        whole = all((folder / name).stat().st_size == size for name, size in manifest["files"].items())
        return dict(manifest["state"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
