"""A batch script's `#SBATCH` lines, and what else in it bears on the job."""

import contextlib
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from gpufleet.errors import UserError
from gpufleet.slurm import options
from gpufleet.slurm.options import SBATCH, Options

_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_RIVALS = {**dict.fromkeys(_MEMORY, _MEMORY), "requeue": ("no-requeue",), "no-requeue": ("requeue",)}
_BY_VARIABLE = {
    **{name.upper().replace("-", "_"): name for name in ("account", "constraint", "error", "export", "gres")},
    **{name.upper().replace("-", "_"): name for name in ("job-name", "output", "partition", "qos", "signal")},
    **{name.upper().replace("-", "_"): name for name in ("gpus", "gpus-per-node", "gpus-per-task", *_MEMORY)},
    "ARRAY_INX": "array",
    "MEM_PER_NODE": "mem",
    "TIMELIMIT": "time",
}
# These describe the machine that a job is submitted from, or are set on the node.
_OF_THIS_MACHINE = re.compile(
    r"HOME|USER|LOGNAME|(OLD)?PWD|SHELL|SHLVL|HOSTNAME|TMPDIR|TERM|DISPLAY|_|\w*PATH|VIRTUAL_ENV|MASTER_\w+"
    r"|(SLURM|SBATCH|GPUFLEET|CUDA|CONDA|MAMBA|XDG|SSH|LD)_\w+"
)
_SECRET = re.compile(r"TOKEN(?!IZ|S)|SECRET|PASSW|CREDENTIAL|(^|_|API)KEY($|_)", re.IGNORECASE)


@dataclass(frozen=True)
class Script:
    text: str
    options: Options
    remarks: list[str]
    """What in it has no effect."""


def has_directives(text: str) -> bool:
    return any(is_read for _, _, is_read in _directives(text))


def _directives(text: str) -> Iterator[tuple[int, str, bool]]:
    """Yield what looks like a directive, with its line's number and whether Slurm would read it."""
    in_header = True
    for number, line in enumerate(text.split("\n"), start=1):
        if re.match(r"\s*#(SBATCH|PBS|BSUB)\s", line, re.IGNORECASE):
            yield number, line.strip(), in_header and line.startswith("#SBATCH")
        in_header &= not line.strip() or line.lstrip().startswith("#")


def read(text: str, given: Sequence[tuple[str, str]] = ()) -> Script:
    """Read a script's directives. The `given` options, as from the command line, override them."""
    found, remarks = [], []
    for number, line, is_read in _directives(text):
        if not is_read:
            why = "only lines that open with #SBATCH, above the first command, are read"
            remarks.append(f"Line {number}, `{line:.60}`, has no effect: {why}.")
            continue
        try:
            pairs, rest = options.parse(shlex.split(line[len("#SBATCH") :], comments=True), SBATCH)
        except (UserError, ValueError) as error:
            raise UserError(f"line {number}: {error}") from None
        if rest:
            why = (
                "a job of unlike parts must be submitted as several"
                if rest[0] in ("hetjob", "packjob")
                else ""
            )
            raise UserError(f"line {number}: {rest[0]!r:.60} is no option; {why or 'quote it, or remove it'}")
        found += pairs
    merged: Options = {}
    for name, value in (*found, *given):
        if name == "mail-type" and name in merged:
            value = f"{merged[name]},{value}"
        merged = {key: one for key, one in merged.items() if key not in _RIVALS.get(name, ())} | {name: value}
    return Script(text, merged, remarks[:20])


def options_in(variables: Mapping[str, str]) -> list[str]:
    """Return the options that variables such as SBATCH_PARTITION stand for."""
    given = ((name, variables.get(f"SBATCH_{suffix}")) for suffix, name in _BY_VARIABLE.items())
    return [f"--{name}={value}" for name, value in given if value]


def exported(script: Script, variables: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Pick the variables that travel with a job. Return them, and the names of secret ones that don't.

    Slurm sends all. Here a job's settings are stored, and its project reads them, so only those go that
    --export or the script names.
    """
    listed = script.options.get("export", "ALL").split(",")
    named = set(re.findall(r"\$\{?([A-Za-z_]\w*)", script.text)) if "ALL" in map(str.upper, listed) else set()
    wanted = sorted(name for name in named & variables.keys() if not _OF_THIS_MACHINE.fullmatch(name))
    withheld = [name for name in wanted if _SECRET.search(name) and name not in listed]
    return {
        name: variables[name] for name in (*wanted, *listed) if name in variables.keys() - withheld
    }, withheld


def script_run_by(command: str | list[str]) -> str | None:
    """Return the file that a command such as `./job.sh` or `bash -l job.sh` runs, if it has that form."""
    words = command
    if isinstance(command, str):
        words = []
        with contextlib.suppress(ValueError):
            words = shlex.split(command[:4096].partition("\n")[0], comments=True)
    if words and re.fullmatch(r"(/[\w/]*/)?(ba|z|da)?sh|source|\.|sbatch", words[0]):
        return next((word for word in words[1:] if not word.startswith("-")), None)
    return words[0] if words and "/" in words[0] else None
