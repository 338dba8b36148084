"""Finding a virtual or conda environment on this host, and running a command in it."""

import contextlib
import json
import os
import sys
from pathlib import Path

from gpufleet.environment_spec import EnvironmentSpec
from gpufleet.errors import UserError
from worker.environments.conda_program import conda_roots

_ACTIVATE = 'for f in "$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$f"; done; exec "$@"'


def find(wanted: EnvironmentSpec, env: dict[str, str]) -> Path:
    """Return the folder of a venv or conda environment. `env` holds the variables of the job's account."""
    named = wanted.venv or wanted.conda or ""
    if named.startswith(("/", "~")):
        candidates = [Path(named.replace("~", env.get("HOME", ""), named.startswith("~")))]
    else:
        candidates = _conda_candidates(named, env)
    for prefix in candidates:
        if os.path.exists(prefix / "pyvenv.cfg") or os.path.isdir(prefix / "conda-meta"):
            return prefix
    raise UserError(f"This node has no environment {named}. Give its full path, or pin a node that has it.")


def _conda_candidates(name: str, env: dict[str, str]) -> list[Path]:
    home = Path(env.get("HOME", "/"))
    roots = conda_roots(env)
    if name == "base":
        return roots
    found = [Path(folder, name) for folder in env.get("CONDA_ENVS_PATH", "").split(os.pathsep) if folder]
    with contextlib.suppress(OSError, ValueError):
        known = map(Path, (home / ".conda/environments.txt").read_text().splitlines())
        found += [prefix for prefix in known if prefix.name == name]
    return found + [root / "envs" / name for root in roots]


def check_trainer(prefix: Path) -> None:
    if not any(prefix.glob("lib/python*/site-packages/gpufleet*")):
        raise UserError(
            f'{prefix} lacks the trainer. In a clone of gpufleet: {prefix}/bin/pip install ".[train]"'
        )


def enter(prefix: Path, argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
    argv = [str(prefix / "bin" / "python"), *argv[1:]] if argv[0] == sys.executable else argv
    env = {name: value for name, value in env.items() if name not in ("VIRTUAL_ENV", "PYTHONHOME")}
    env["PATH"] = os.pathsep.join([str(prefix / "bin"), env["PATH"]])
    if not os.path.isdir(prefix / "conda-meta"):
        return argv, env | {"VIRTUAL_ENV": str(prefix)}
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
        saved = json.loads((prefix / "conda-meta" / "state").read_text())["env_vars"]
        env = {name: str(value) for name, value in saved.items()} | env
    env |= {"CONDA_PREFIX": str(prefix), "CONDA_DEFAULT_ENV": prefix.name}
    has_hooks = any(prefix.glob("etc/conda/activate.d/*.sh"))
    return ["bash", "-c", _ACTIVATE, "bash", *argv] if has_hooks else argv, env
