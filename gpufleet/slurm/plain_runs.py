"""Noticing a batch script that is run as a plain command, where its directives are only comments."""

from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from gpufleet.errors import UserError
from gpufleet.slurm import script, values

if TYPE_CHECKING:
    from collections.abc import Callable

    from gpufleet.spec import JobSpec

HEADER_BYTES = 64 * 1024


def check(spec: "JobSpec", open_file: "Callable[[str], BinaryIO | None]") -> str:
    """Refuse such a job if it would do less than the script asks. Otherwise return a notice, or ""."""
    if spec.slurm or spec.command is None:
        return ""
    name, text = "the command", spec.command if isinstance(spec.command, str) else ""
    if (path := script.script_run_by(spec.command)) and (file := open_file(path)):
        with file:
            name, text = path, file.read(HEADER_BYTES).decode("utf-8-sig", "replace")
    if not script.has_directives(text):
        return ""
    remedy = f"Submit it with `gpufleet sbatch {path if name == path else 'SCRIPT'}`"
    if lacking := _lacking(spec, text):
        raise UserError(
            f"{name:.200} is a Slurm script, and run like this it would lack {lacking}. {remedy}."
        )
    return f"The #SBATCH lines of {name:.200} have no effect in a plain command. {remedy} to have them read."


def open_local(path: Path) -> BinaryIO | None:
    try:
        return path.open("rb") if path.is_file() else None
    except OSError:
        return None


def _lacking(spec: "JobSpec", text: str) -> str:
    resources = spec.resources
    try:
        options = script.read(text).options
        cards = (values.cards(options, name) for name in ("gres", "gpus", "gpus-per-node", "gpus-per-task"))
        lacks = {
            "its array": "array" in options and not _sets_task_itself(spec),
            "its cards": any(one and one[1] for one in cards) and not (resources and resources.gpus),
            "its nodes": (values.count(options, "nodes") or 1) > (resources.nodes if resources else 1),
        }
    except UserError:
        return ""
    return " and ".join(filter(lacks.get, lacks))


def _sets_task_itself(spec: "JobSpec") -> bool:
    return "SLURM_ARRAY_TASK_ID" in spec.env or "env.SLURM_ARRAY_TASK_ID" in str(spec.sweep)
