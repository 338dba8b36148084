"""A pyproject.toml's own code: run in place, yet with its commands and metadata as if it were installed."""

import re
import tomllib
from pathlib import Path
from typing import Any

from worker.environments.recipe import read_text

_PURE_BACKENDS = ("setuptools", "hatchling", "flit_core", "pdm", "poetry", "uv_build")
_OWN_LAYOUT = re.compile(
    r"'(package-dir|where|module-root|from|sources|ext-modules|hooks)': (?!\[?(\{'': )?'(src|\.|)')"
)
_COMMAND = """#!/usr/bin/env python
import pkgutil, sys
if __name__ == "__main__":
    sys.exit({})
"""


def read(file: Path) -> dict[str, Any]:
    return tomllib.loads(read_text(file))


def needs_building(settings: dict[str, Any], folder: Path) -> bool:
    """Tell whether only its build backend knows what the project holds, or where its modules lie."""
    project, tools = settings.get("project"), settings.get("tool", {})
    if project is None or {"dependencies", "optional-dependencies", "scripts"} & set(
        project.get("dynamic", ())
    ):
        return True
    backend = settings.get("build-system", {}).get("build-backend", "setuptools")
    of_backends = [tools.get(name) for name in ("setuptools", "hatch", "poetry")]
    of_backends.append(tools.get("uv", {}).get("build-backend"))
    compiles = (folder / "setup.py").is_file() and "ext_modules" in read_text(folder / "setup.py")
    return compiles or not backend.startswith(_PURE_BACKENDS) or bool(_OWN_LAYOUT.search(str(of_backends)))


def stand_in(file: Path, target: Path) -> list[str]:
    """Write the project's commands in `target`/bin, and its metadata beside that. Return its PYTHONPATH."""
    project, folder = read(file)["project"], file.resolve().parent
    groups = {"console_scripts": project.get("scripts", {}), **project.get("entry-points", {})}
    name, version = re.sub(r"\W+", "_", project.get("name", "project")), project.get("version", "0")
    (metadata := target / f"{name}-0.dist-info").mkdir(parents=True, exist_ok=True)
    (metadata / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: {project.get('name')}\nVersion: {version}\n"
    )
    sections = (
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in one.items()) for group, one in groups.items()
    )
    (metadata / "entry_points.txt").write_text("".join(sections))
    for command, reference in (project.get("scripts", {}) | project.get("gui-scripts", {})).items():
        call = f"pkgutil.resolve_name({reference.partition('[')[0].replace(' ', '')!r})()"
        write_command(target, command, _COMMAND.format(call))
    return [str(path) for path in (folder / "src", folder, target) if path.is_dir()]


def write_command(target: Path, name: str, script: str) -> None:
    (path := target / "bin" / Path(name).name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text(script)
    path.chmod(0o755)
