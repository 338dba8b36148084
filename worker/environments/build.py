"""Build a job's environment from its file, unless this host has it.

A program of its own. It runs as the job's account, in the job's folder, and what it prints is the set-up log.
"""

import fcntl
import hashlib
import json
import os
import shutil
import sys
import time
from pathlib import Path
from typing import Any

from gpufleet.errors import UserError
from worker.environments import projects, with_pip, with_uv
from worker.environments.recipe import Recipe

_OTHER_LOCKS = ("poetry.lock", "pdm.lock", "Pipfile.lock", "pixi.lock", "conda-lock.yml", "pylock.toml")


def recipe_for(request: dict[str, Any]) -> Recipe:
    file, inherited, kind = Path(request["file"]), request["inherit"], request["kind"]
    if kind == "conda_file":
        from worker.environments import with_conda

        recipe = with_conda.from_file(file, request["frozen"], inherited)
    elif kind == "requirements":
        recipe = with_pip.from_requirements(file, request["frozen"], inherited)
    elif kind == "uv_lock" or with_uv.is_needed(file):
        file.stat()
        project = file.with_name("pyproject.toml") if kind == "uv_lock" else file
        return with_uv.from_project(project, request["extras"], inherited)
    else:
        recipe = with_pip.from_pyproject(file, request["extras"], inherited)
    unread = [*_OTHER_LOCKS, *["uv.lock", ".python-version"] * (kind == "requirements")]
    recipe.remarks += [
        f"Its {name} has no effect with {file}." for name in unread if file.with_name(name).exists()
    ]
    return recipe


def build(prefix: Path, recipe: Recipe) -> None:
    shutil.rmtree(prefix, ignore_errors=True)
    try:
        recipe.install(prefix)
        os.sync()
        (prefix / "ready").touch()
    finally:
        if not (prefix / "ready").exists():
            shutil.rmtree(prefix, ignore_errors=True)


def main(request: dict[str, Any]) -> None:
    file = request["file"]
    try:
        recipe = recipe_for(request)
        python_path = projects.stand_in(recipe.project, Path(request["project"])) if recipe.project else []
    except (OSError, ValueError, TypeError, AttributeError, KeyError, UserError) as error:
        sys.exit(f"Error: can't use {file}: {error}")
    sources = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
    # An environment links to the worker's own packages, which an upgrade puts in a new folder.
    parts = [
        sys.version,
        sys.base_prefix,
        sys.prefix,
        request["inherit"],
        sorted(sources.items()),
        recipe.parts,
    ]
    prefix = Path(request["cache"], hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16])
    began_s, built = time.monotonic(), False
    with open(prefix.with_suffix(".lock"), "w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"Another job has environment {prefix.name} in hand; waiting for it.", flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if built := not (prefix / "ready").exists():
            print(f"Building environment {prefix.name} from {file}.", flush=True)
            build(prefix, recipe)
        (prefix / "ready").touch()
    took = f"Built environment {prefix.name} in {time.monotonic() - began_s:.0f} s."
    said = took if built else f"Using environment {prefix.name}, which this node has built already."
    print(said := " ".join([said, *recipe.remarks]), flush=True)
    for name, script in recipe.commands.items():
        projects.write_command(Path(request["project"]), name, script)
    result = {"prefix": str(prefix), "python_path": python_path, "variables": recipe.variables, "said": said}
    Path(request["result"]).write_text(json.dumps(result))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
