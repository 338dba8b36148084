"""Environments that conda, mamba or micromamba builds from an environment.yml."""

import json
import os
import shlex
import tempfile
from pathlib import Path

import yaml

from gpufleet import textfiles
from worker.environments import with_pip
from worker.environments.conda_program import conda_program
from worker.environments.recipe import Recipe, run

# A `name` or `prefix` says where it lay on its author's machine.
_KNOWN = ("channels", "dependencies", "variables", "name", "prefix")


def from_file(file: Path, frozen: bool, inherited: list[str]) -> Recipe:
    given = textfiles.load_document(textfiles.decode(file.read_bytes()))
    if not (isinstance(given, dict) and isinstance(given.get("dependencies"), list)):
        raise ValueError("it has no list of dependencies; `conda env export` writes one")
    packages = [one for one in given["dependencies"] if isinstance(one, str)]
    for_pip = [
        line for one in given["dependencies"] if isinstance(one, dict) for line in one.get("pip") or ()
    ]
    wanted = {"channels": given.get("channels") or [], "dependencies": packages + ["pip"] * bool(for_pip)}
    parts, needs_source = with_pip.parts_of(with_pip.lines_of("\n".join(for_pip), file.parent, set()), frozen)
    settings = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("CONDA_OVERRIDE_")]

    def install(prefix: Path) -> None:
        if not (program := conda_program(dict(os.environ))):
            raise SystemExit(
                "Error: this node has no conda, mamba or micromamba. Install one, or pin another node."
            )
        create = ["env", "create"] if Path(program).name == "conda" else ["env", "create", "--yes"]
        with tempfile.NamedTemporaryFile("w", suffix=".yml") as clean:
            yaml.safe_dump({key: value for key, value in wanted.items() if value}, clean)
            clean.flush()
            run(program, *create, "--prefix", prefix, "--file", clean.name)
        with_pip.inherit(prefix, inherited)
        arguments = [word for line in for_pip for word in (shlex.split(line) if line[:1] == "-" else [line])]
        with_pip.install(prefix, arguments, needs_source, file.parent)

    variables = {str(name): str(value) for name, value in (given.get("variables") or {}).items()}
    remarks = [f"`{key}` in {file} has no effect." for key in given if key not in _KNOWN]
    return Recipe(install, [json.dumps(wanted), *parts, *sorted(settings)], None, variables, remarks)
