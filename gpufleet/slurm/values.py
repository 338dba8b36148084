"""The values of Slurm's options: counts, sizes, times, arrays, cards and lists of hosts."""

import math
import re
import signal
from itertools import product

from gpufleet.errors import UserError
from gpufleet.slurm.options import Options

MAX_LISTED = 1000
_N = "([0-9]{1,9})"


def refusal(name: str, value: str, advice: str) -> UserError:
    return UserError(f"--{name}={value:.80}: {advice}")


def count(options: Options, name: str) -> int | None:
    """Read a count above zero. Of a range of nodes, such as 2-4, take the least."""
    if name not in options:
        return None
    found = re.fullmatch(_N + f"(?:-{_N})?" * (name == "nodes"), options[name])
    if not (found and int(found[1])):
        raise refusal(name, options[name], "must be a whole number above zero")
    return int(found[1])


def size_mb(options: Options, name: str) -> int:
    """Read a size, in MiB unless it has a unit. 0 means no limit."""
    if not (found := re.fullmatch(f"{_N}([KMGT]?)B?", options.get(name, "0").upper())):
        raise refusal(name, options[name], "is not a size; write a whole number and a unit, such as 8G")
    return math.ceil(int(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 1))


def minutes(text: str) -> int:
    """Read a time limit, rounded up to minutes as Slurm does. 0 means no limit."""
    if text.upper() in ("UNLIMITED", "INFINITE", "-1"):
        return 0
    if not (found := re.fullmatch(f"(?:{_N}-)?({_N}(?::{_N}){{0,2}})", text)):
        raise refusal("time", text, "is not a time; write MINUTES, HH:MM:SS or D-HH:MM:SS")
    parts = [int(part) for part in found[2].split(":")]
    units_s = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = sum(part * unit_s for part, unit_s in zip(parts, units_s, strict=False))
    return math.ceil((int(found[1] or 0) * 86400 + seconds) / 60)


def array(text: str) -> tuple[list[int], int | None]:
    """Return an array's indices, and how many of its tasks may run at once."""
    listed, has_limit, limit = text.partition("%")
    indices: set[int] = set()
    for part in listed.removeprefix("[").removesuffix("]").split(","):
        found = re.fullmatch(f"{_N}(?:-{_N}(?::([1-9][0-9]{{0,8}}))?)?", part)
        span = found and range(int(found[1]), int(found[2] or found[1]) + 1, int(found[3] or 1))
        if not span or (has_limit and not re.fullmatch(_N, limit)):
            raise refusal("array", text, "is not an array; write one such as 0-9, 1,3,5, 0-20:5 or 0-99%4")
        if len(span) > MAX_LISTED or len(indices := indices.union(span)) > MAX_LISTED:
            raise refusal("array", text, f"has over {MAX_LISTED:,} tasks; submit it in parts")
    return sorted(indices), int(limit or 0) or None


def cards(options: Options, name: str) -> tuple[str, int] | None:
    """Read `[TYPE:]COUNT`, or for --gres `gpu[:TYPE][:COUNT]`. Return None if no cards are named."""
    named = [
        one.removeprefix("gres/").removeprefix("gres:") for one in options.get(name, "").split(",") if one
    ]
    if name == "gres":
        named = [one[4:] for one in named if one.partition(":")[0] == "gpu"]
    if not named:
        return None
    found = re.fullmatch(f"(?:([^:]+):)?{_N}|([^:]*)", named[0])
    if not found or len(named) > 1 or (name != "gres" and found[2] is None):
        raise refusal(name, options[name], "must name one type of card at most, and a count, such as a100:2")
    return found[1] or found[3] or "", int(found[2] or 1)


def warning_signal(text: str) -> tuple[str, int, bool]:
    """Read `[B:]SIGNAL[@SECONDS]`. Return its name, the seconds, and whether it goes to the script."""
    found = re.fullmatch(f"(?:([RB]{{1,2}}):)?(?:SIG)?([A-Z0-9]+)(?:@{_N})?", text.upper())
    known = {key: one.name for one in signal.Signals for key in (one.name[3:], str(one.value))}
    if not (found and found[2] in known):
        raise refusal("signal", text, "is not a signal and a time; write one such as B:USR1@60")
    return known[found[2]], int(found[3] or 60), "B" in (found[1] or "")


def hosts(text: str) -> list[str]:
    """Write out a list such as `gpu[01-03,7],login`."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\s\[]|\[[^\[\]]*\]|\[)+", text):
        pieces = re.split(r"\[([^\[\]]*)\]", entry)
        choices = [_numbers(piece) if at % 2 else [piece] for at, piece in enumerate(pieces)]
        if len(names) + math.prod(map(len, choices)) > MAX_LISTED:
            raise UserError(f"{text:.80} lists over {MAX_LISTED:,} hosts; list fewer")
        names += map("".join, product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for part in ranges.split(","):
        found = re.fullmatch(f"{_N}(?:-{_N})?", part)
        if not (found and 0 <= int(found[2] or found[1]) - int(found[1]) < MAX_LISTED - len(numbers)):
            raise UserError(f"[{ranges:.80}] is not a range of hosts; write one such as gpu[01-04]")
        numbers += (str(n).zfill(len(found[1])) for n in range(int(found[1]), int(found[2] or found[1]) + 1))
    return numbers


def spread(tasks: int, nodes: int) -> list[int]:
    """Return how many of the tasks each node gets."""
    return [tasks // nodes + (node < tasks % nodes) for node in range(nodes)]
