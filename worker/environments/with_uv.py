"""Environments that uv builds: those of a project with a lock file, uv's settings or a Python of its own."""

import json
import os
import platform
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet

from worker.environments import projects, with_pip
from worker.environments.recipe import Recipe, digest_of, read_text, run

# `uv run` uses the built environment as it is. As other jobs share that, whatever would change it gets one of
# the job's own: that of its `setup` lines, or else the usual .venv.
_UV = """#!/bin/sh
[ -z "$GPUFLEET_SETUP_PACKAGES" ] || export UV_PROJECT_ENVIRONMENT="$VIRTUAL_ENV"
case " $* " in
    *" --extra"* | *"-group"* | *" --all-"* | *" --package"* | *" --python"* | *" --no-dev "*) ;;
    " run "*) [ -d .venv ] || export UV_PROJECT_ENVIRONMENT="$VIRTUAL_ENV" UV_NO_SYNC=1 ;;
esac
exec {uv} "$@"
"""


def _nearest(folder: Path, name: str) -> Path | None:
    """Find a file in the project's folder, or above it within the job's, as at the root of a workspace."""
    places = [folder, *(one for one in folder.parents if one.is_relative_to(Path.cwd()))]
    return next((place / name for place in places if (place / name).is_file()), None)


def is_needed(file: Path) -> bool:
    """Tell whether pip and the worker's Python would ignore something that the project asks for."""
    settings, folder, ours = projects.read(file), file.resolve().parent, platform.python_version()
    if "project" not in settings:
        return False
    pinned = _nearest(folder, ".python-version")
    return bool(
        _nearest(folder, "uv.lock")
        or "uv" in settings.get("tool", {})
        or (pinned and not f"{ours}.".startswith(f"{read_text(pinned).strip()}."))
        or ours not in SpecifierSet(settings["project"].get("requires-python", ""))
    )


def from_project(file: Path, extras: list[str], inherited: list[str]) -> Recipe:
    from uv import find_uv_bin

    settings, folder = projects.read(file), file.resolve().parent
    lock, is_built = (
        _nearest(folder, "uv.lock"),
        "project" in settings and projects.needs_building(settings, folder),
    )
    local = dict(_local_packages(settings, folder, lock))
    local |= {settings["project"]["name"]: folder} if is_built else {}
    options = [*["--locked"] * bool(lock), *["--no-install-project"] * (not is_built)]
    options += [*(f"--extra={name}" for name in extras), *[f"--python={sys.executable}"] * bool(inherited)]
    files = [lock, *(_nearest(folder, name) for name in (".python-version", "uv.toml"))]
    asked = {
        key: one
        for key, one in settings.get("project", {}).items()
        if "dependencies" in key or "python" in key
    }
    parts = [*options, *(read_text(one).replace("\r", "") for one in files if one)]
    parts += [
        json.dumps(
            [asked, settings.get("dependency-groups"), settings.get("tool", {}).get("uv")], default=str
        )
    ]
    parts += [f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("UV_")]
    parts += [digest_of(path) for _, path in sorted(local.items())]

    def install(prefix: Path) -> None:
        # Of the Pythons that would do, uv takes the first on the path.
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
        env = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
        afresh = [f"--reinstall-package={name}" for name in local]  # uv's cache misses a change of code.
        argv = [find_uv_bin(), "sync", "--no-editable", *options, *afresh]
        run(*argv, cwd=folder, env=env | {"UV_PROJECT_ENVIRONMENT": str(prefix), "PATH": path})
        with_pip.inherit(prefix, inherited)

    project = file if "project" in settings and not is_built else None
    return Recipe(install, parts, project, commands={"uv": _UV.format(uv=shlex.quote(find_uv_bin()))})


def _local_packages(settings: dict[str, Any], folder: Path, lock: Path | None) -> Iterator[tuple[str, Path]]:
    """Yield the name and place of each package that is installed from a file or folder of the job's."""
    if lock:
        for package in projects.read(lock).get("package", ()):
            for kind, place in package.get("source", {}).items():
                if kind in ("editable", "directory", "path") and (lock.parent / place).resolve() != folder:
                    yield package["name"], lock.parent / place
        return
    of_uv = settings.get("tool", {}).get("uv", {})
    for name, sources in of_uv.get("sources", {}).items():
        for source in sources if isinstance(sources, list) else [sources]:
            yield from [(name, folder / source["path"])] if "path" in source else ()
    for pattern in of_uv.get("workspace", {}).get("members", ()):
        for member in folder.glob(f"{pattern}/pyproject.toml"):
            yield projects.read(member)["project"]["name"], member.parent
