"""The client's part in submitting a batch script: the script, and the variables of the shell."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from gpufleet import packing, textfiles
from gpufleet.errors import UserError
from gpufleet.jobfile import with_changes
from gpufleet.session import Session
from gpufleet.slurm import options, script
from gpufleet.spec import MAX_ARGUMENT_BYTES, JobSpec


def read_script(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_ARGUMENT_BYTES + 1)
        if len(raw) > MAX_ARGUMENT_BYTES or not raw.strip():
            raise UserError("a batch script must have 1 byte to 128 KiB; have it call a file beside it")
        return textfiles.decode(raw)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def job_for(
    session: Session,
    text: str,
    name: str,
    words: Sequence[str],
    arguments: Sequence[str],
    changes: Mapping[str, Any],
    shell: Mapping[str, str],
) -> tuple[JobSpec, list[str]]:
    """Have the server make a job of a script. Return it, with `code: .`, and remarks on the `shell`."""
    words = [*script.options_in(shell), *words]
    given = options.parse(words, options.SBATCH)[0]
    try:
        variables, withheld = script.exported(script.read(text, given), shell)
    except UserError as error:
        raise UserError(f"{name}: {error}") from None
    body = {"script": text, "name": name, "options": words, "arguments": arguments, "variables": variables}
    body["now"] = datetime.now().astimezone().isoformat()
    job = session.request("POST", "/jobs/from-sbatch", json=body).json()
    if changes.get("workdir"):
        del job["resume_workdir"]
    spec = JobSpec.parse(with_changes(job if "workdir" in job else job | {"code": "."}, dict(changes)))
    remarks = [f"From your shell it gets {', '.join(variables)}."] * bool(variables)
    for secret in sorted(set(withheld) - set(spec.secrets)):
        remedy = f"Store it with `gpufleet secrets set {secret}`, and give --secret {secret}"
        remarks.append(f"{secret} stays in your shell, as it looks like a secret. {remedy}.")
    active = shell.get("VIRTUAL_ENV") or shell.get("CONDA_DEFAULT_ENV", "base")
    if active != "base" and not (spec.environment or "activate" in text):
        remarks.append(f"Your shell's environment, {active}, does not go with it. --environment names one.")
    return spec, remarks


def unsent_inputs(spec: JobSpec, folder: Path) -> list[str]:
    """Remark on files that the script names and that are here, but won't be sent."""
    assert spec.slurm
    commands = re.sub(r"(?m)^\s*#.*|.*(activate|mkdir).*", "", str(spec.command))
    words = {*re.findall(r"[\w./-]{1,200}", commands), *spec.slurm.arguments}
    names = ", ".join(packing.left_out(folder, words)[:10]) if spec.code == "." else ""
    remedy = "If the job reads it, write !NAME in .gpufleetignore, or use a named data set"
    return [f"Not sent, as it is ignored: {names}. {remedy}."] * bool(names)
