"""Finding where conda, mamba or micromamba is installed for an account."""

import os
import shutil
from pathlib import Path

_CONDA_ROOTS = (".conda", "miniconda3", "anaconda3", "miniforge3", "mambaforge", "micromamba")


def conda_roots(env: dict[str, str]) -> list[Path]:
    home = Path(env.get("HOME", "/"))
    roots = [Path(env[key]).parents[1] for key in ["CONDA_EXE"] if env.get(key, "").count("/") > 1]
    roots += [Path(env[key]) for key in ["MAMBA_ROOT_PREFIX"] if env.get(key)]
    roots += [*(home / root for root in _CONDA_ROOTS), home / ".local/share/mamba", Path("/opt/conda")]
    return roots


def conda_program(env: dict[str, str]) -> str | None:
    """Find micromamba, mamba or conda: on the path, or where their installers put them."""
    places = [env.get("PATH", os.defpath), *(str(root / "bin") for root in conda_roots(env))]
    places += [os.path.dirname(env.get("MAMBA_EXE", "")), f"{env.get('HOME')}/.local/bin"]
    path = os.pathsep.join(filter(None, places))
    return next(
        filter(None, (shutil.which(name, path=path) for name in ("micromamba", "mamba", "conda"))), None
    )
