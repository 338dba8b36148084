"""Reading the simulator's node and job files."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ..estimates.records import Outcome, Work
from ..model import Card, Node, Request
from .tables import FileProblem, Row, read_rows

# Traces give shares of a card and often no size, so every simulated card has a million parts to share.
CARD_PARTS = 1_000_000
_MOST_CARDS = 256

_NODE_COLUMNS = ("name", "cpus", "ram_mb", "gpus", "gpu_type", "vram_mb")
_JOB_COLUMNS = ("id", "submit_s", "user", "name", "gpus", "gpu_fraction", "cpus", "ram_mb", "gpu_types")
_JOB_COLUMNS_LATER = ("duration_s", "state", "time_limit_s")
_SACCT_COLUMNS = (
    "jobid", "jobidraw", "jobname", "elapsedraw", "timelimit", "timelimitraw", "nnodes", "allocnodes",
    "alloctres", "reqtres", "allocgres", "reqgres", "alloccpus", "ncpus", "reqcpus",
)  # fmt: skip
_NEVER = ("none", "unknown")
_SACCT_FORMAT = "JobID,User,JobName,Submit,ElapsedRaw,Timelimit,NNodes,AllocTRES,State"
_OUTCOMES: dict[str, Outcome] = {
    "": "completed", "COMPLETED": "completed", "SUCCEEDED": "completed", "PASS": "completed",
    "CANCELLED": "cancelled", "CANCELED": "cancelled", "KILLED": "cancelled",
    "TIMEOUT": "clipped", "DEADLINE": "clipped", "PREEMPTED": "clipped", "NODE_FAIL": "clipped",
    "RUNNING": "clipped",
}  # fmt: skip


@dataclass(frozen=True, slots=True)
class TraceJob:
    """A job as a trace gives it. Its request is the whole job's, unless the trace says how many nodes."""

    id: str
    submit_s: float
    work: Work
    duration_s: float | None
    """None for a job that had not ended."""
    outcome: Outcome = "completed"


def read_nodes(path: Path) -> list[Node]:
    rows = read_rows(path, _NODE_COLUMNS, [{"name", "gpus"}])
    _check_unique(path, rows, "name", "nodes")
    return [_node(row) for row in rows]


def read_jobs(path: Path, *, timed: bool) -> list[TraceJob]:
    """Read a job file or the output of `sacct --parsable2`. With `timed`, jobs need their times."""
    needed = {"id", "gpus", "submit_s", "duration_s"} if timed else {"id", "gpus"}
    rows = read_rows(
        path, _JOB_COLUMNS + _JOB_COLUMNS_LATER + _SACCT_COLUMNS, [needed, {"jobid"}, {"jobidraw"}]
    )
    if rows and "id" not in rows[0].cells and {"jobid", "jobidraw"} & rows[0].cells.keys():
        return _sacct_jobs(path, rows)
    _check_unique(path, rows, "id", "jobs")
    return [_job(row, timed) for row in rows]


def _check_unique(path: Path, rows: list[Row], column: str, plural: str) -> None:
    if not rows:
        raise FileProblem(f"{path}: there are no {plural} under the header")
    lines: dict[str, int] = {}
    for row in rows:
        if not row.text(column):
            raise row.problem(f"{column} is empty")
        if lines.setdefault(row.text(column), row.line) != row.line:
            raise row.problem(f"{column} {row.text(column)!r} is also on line {lines[row.text(column)]}")


def _gpus(row: Row) -> int:
    # A note or a cut-off line must not pass as a node or a job without cards.
    if "gpus" not in row.cells or sum(map(bool, row.cells.values())) < 2:
        raise row.problem("this is not a full row; complete it, or start the line with # to skip it")
    return int(row.number("gpus", whole=True) or 0)


def _node(row: Row) -> Node:
    gpus, ram_mb = _gpus(row), row.number("ram_mb", whole=True)
    if gpus > _MOST_CARDS:
        raise row.problem(f"gpus is {gpus}; a node can have {_MOST_CARDS} at most")
    cards = tuple(Card(index, row.optional("gpu_type"), CARD_PARTS, CARD_PARTS) for index in range(gpus))
    return Node(row.text("name"), row.number("cpus"), None if ram_mb is None else int(ram_mb), cards)


def _job(row: Row, timed: bool) -> TraceJob:
    gpus, fraction = _gpus(row), row.number("gpu_fraction")
    if gpus and fraction is not None and not 0 < fraction <= 1:
        raise row.problem(f"gpu_fraction is {fraction:g}; it must be above 0 and at most 1")
    submit_s = row.number("submit_s") if timed else 0.0
    if submit_s is None:
        raise row.problem("submit_s is empty; only `pack` can use jobs without times")
    request = Request(
        gpus=gpus,
        gpu_fraction=fraction if gpus and fraction != 1 else None,
        cpus=row.number("cpus") or 0,
        ram_mb=int(row.number("ram_mb", whole=True) or 0),
        gpu_types=_distinct(row.optional("gpu_types").split("|")),
    )
    duration_s, limit_s = (row.number("duration_s"), row.number("time_limit_s")) if timed else (None, None)
    return TraceJob(row.text("id"), submit_s, _work(row, request, limit_s), duration_s, _outcome(row))


def _work(row: Row, request: Request, limit_s: float | None) -> Work:
    """Build a row's `Work`. The user and the job's name stand in for the project and the command."""
    user, name = row.optional("user"), row.optional("name") or row.text("jobname")
    return Work(user, user, name, (name,) if name else (), request, limit_s or None)


def _outcome(row: Row) -> Outcome:
    return _OUTCOMES.get(row.optional("state").upper().partition(" ")[0].rstrip("+"), "failed")


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted({name.strip() for name in names} - {""}))


def _sacct_jobs(path: Path, rows: list[Row]) -> list[TraceJob]:
    columns = rows[0].cells.keys()
    lengths = {"elapsedraw", "elapsed"} & columns or {"start", "end"} <= columns
    if (
        "submit" not in columns
        or not lengths
        or not {"alloctres", "reqtres", "allocgres", "reqgres"} & columns
    ):
        raise FileProblem(f"{path}: columns are missing; use sacct --parsable2 --format={_SACCT_FORMAT}")
    # A requeued job is listed once for each run; steps such as 12.batch are parts of their job.
    latest = {row.text("jobid", "jobidraw"): row for row in rows}
    ran = [(job_id, row) for job_id, row in latest.items() if "." not in job_id and _ran(row)]
    if not ran:
        raise FileProblem(f"{path}: none of its jobs ever started")
    origin_s = min(_moment_s(row, "submit") for _, row in ran)
    return [_sacct_job(job_id, row, origin_s) for job_id, row in ran]


def _ran(row: Row) -> bool:
    never_started = row.text("start").lower() in _NEVER or row.cells.get("alloctres") == ""
    return not never_started and not row.text("state").upper().startswith("PENDING")


def _sacct_job(job_id: str, row: Row, origin_s: float) -> TraceJob:
    tres = dict(item.partition("=")[::2] for item in row.text("alloctres", "reqtres").lower().split(","))
    typed = {key.partition(":")[2]: value for key, value in tres.items() if key.startswith("gres/gpu:")}
    old_style = re.findall(r"gpu(?::[^:,]+)?:(\d+)", row.text("allocgres", "reqgres"))
    try:
        gpus = int(tres.get("gres/gpu") or sum(map(int, typed.values() or old_style)))
        nodes = max(int(tres.get("node") or _scaled(row.text("nnodes", "allocnodes") or "1", 1)), 1)
        cpus = float(tres.get("cpu") or row.text("alloccpus", "ncpus", "reqcpus") or 0)
        ram_mb = _scaled(tres.get("mem", "0"), 1024**2) / 1024**2
        if not all(0 <= amount < 1e12 for amount in (gpus, nodes, cpus, ram_mb)):
            raise ValueError
    except (ValueError, OverflowError):
        raise row.problem(f"can't read the resources {row.text('alloctres', 'reqtres')!r}") from None
    request = Request(
        nodes=nodes, gpus=-(-gpus // nodes), cpus=round(cpus / nodes, 3), ram_mb=int(ram_mb / nodes)
    )
    limit_s = _span_s(row.text("timelimit")) or 60 * (_span_s(row.text("timelimitraw")) or 0)
    work = _work(row, request, limit_s)
    return TraceJob(job_id, _moment_s(row, "submit") - origin_s, work, _elapsed_s(row), _outcome(row))


def _scaled(text: str, plain_unit: int) -> float:
    """Parse a Slurm amount such as 64G; a bare number counts in `plain_unit`."""
    power = "KMGTP".find(text[-1:].upper()) + 1
    return float(text[:-1]) * float(1024**power) if power else float(text) * plain_unit


def _elapsed_s(row: Row) -> float | None:
    if row.text("elapsedraw"):
        return row.number("elapsedraw", whole=True)
    text = row.text("elapsed")
    if not text:
        if "end" not in row.cells:
            raise row.problem("the elapsed time is empty")
        ended = row.text("end").lower() not in _NEVER
        return max(_moment_s(row, "end") - _moment_s(row, "start"), 0) if ended else None
    if (seconds := _span_s(text)) is None:
        raise row.problem(f"the elapsed time is {text!r}; expected [days-]hours:minutes:seconds")
    return seconds


def _span_s(text: str) -> float | None:
    span = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})(?:\.\d+)?", text)
    if not span:
        return None
    clock = sum(int(part) * 60**power for power, part in enumerate(reversed(span[2].split(":"))))
    return float(int(span[1] or 0) * 86400 + clock)


def _moment_s(row: Row, column: str) -> float:
    text = row.text(column)
    try:
        if text.isdecimal():
            return float(text)
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise row.problem(f"{column} is {text!r}; expected a time such as 2024-05-01T09:30:00") from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
