"""Printing. Users' text is never read as markup, and never reaches the terminal as control codes."""

import json
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import TypeVar

from pydantic import BaseModel
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TransferSpeedColumn
from rich.table import Table
from rich.text import Text

from gpufleet import describe, schemas, sweeps
from gpufleet.moments import IN_TEXT
from gpufleet.states import Reason
from gpufleet.transfer import OnProgress

M = TypeVar("M", bound=BaseModel)
_COLOURS = {
    **dict.fromkeys(("succeeded", "online", "ok"), "green"),
    **dict.fromkeys(("failed", "unhealthy", "fail"), "red"),
    **dict.fromkeys(("cordoned", "draining", "warn"), "yellow"),
    "running": "blue",
}
json_printed = threading.Event()
remarks = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def plain(value: object) -> str:
    return "".join(char if char.isprintable() else " " for char in str("" if value is None else value))


def remark(text: str) -> None:
    """Print to standard error, so that standard output holds only what was asked for."""
    remarks.print(plain(text))


def print_json(data: BaseModel | Iterable[BaseModel]) -> None:
    found = (
        data.model_dump(mode="json")
        if isinstance(data, BaseModel)
        else [item.model_dump(mode="json") for item in data]
    )
    print(json.dumps(found, indent=2))
    json_printed.set()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(header), header_style="bold")
    for title in header:
        table.add_column(Text(title), overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell), _COLOURS.get(str(cell), "")) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def print_list(
    items: Iterable[M], as_json: bool, row: Callable[[M], dict[str, object]], if_none: str
) -> None:
    found = list(items)
    if as_json:
        print_json(found)
    elif found:
        print_table(list(row(found[0])), (list(row(item).values()) for item in found))
    else:
        remark(if_none)


def local_time(moment: datetime | None, otherwise: str = "never") -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M}" if moment else otherwise


def _with_local_times(text: str) -> str:
    def local(found: re.Match[str]) -> str:
        try:
            return local_time(datetime.fromisoformat(found[0]))
        except ValueError:  # Part of a reason that someone typed.
            return found[0]

    return IN_TEXT.sub(local, text)


def print_placement(placement: schemas.Placement, eta: schemas.Eta | None) -> None:
    for line in filter(None, [placement.summary, placement.suggestion]):
        print(plain(_with_local_times(line)))
    if eta:
        print(plain(f"Starts: {describe.starts(eta)}. Ends: {describe.finishes(eta)}. Basis: {eta.basis}"))
    if placement.candidates:
        print()
        print_table(
            ("NODE", "CARD", "FITS", "SCORE", "WHY", "FACTORS"), map(_candidate_row, placement.candidates)
        )
    if placement.others:
        print(plain(placement.others))


def print_leaderboard(sweep: schemas.Sweep) -> None:
    board = sweep.leaderboard
    params = list(dict.fromkeys(key for one in board for key in one.params))
    metrics = [name for at, name in enumerate(sweep.metric_names) if at < 8 or name == sweep.sorted_by]
    rows = (
        (
            one.job_id,
            one.reason.label if one.reason == Reason.STOPPED_EARLY else one.state,
            *(sweeps.as_text(one.params.get(key, "")) for key in params),
            one.progress and f"{one.progress.step:g}/{one.progress.total_steps:g}",
            *(describe.number(one.value_of(name)) for name in metrics),
            one.adapter_id,
        )
        for one in board
    )
    with_adapters = "ADAPTER" if any(one.adapter_id for one in board) else ""
    print_table(("JOB", "STATE", *map(plain, params), "STEP", *map(plain, metrics), with_adapters), rows)
    if sweep.ranking:
        remark(sweep.ranking + f" The best is job {sweep.best_job_id}." * bool(sweep.best_job_id))


def _candidate_row(one: schemas.Candidate) -> tuple[object, ...]:
    return (
        one.node,
        f"{one.gpu} (simulated)" if one.simulated else one.gpu,
        "yes" if one.fits else "no",
        "" if one.score is None else f"{one.score:.3f}",
        one.reason,
        ", ".join(f"{name} {value:.3g}" for name, value in one.factors.items()),
    )


@contextmanager
def transfer_bar(label: str) -> Iterator[OnProgress]:
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(binary_units=True))
    with Progress(
        *columns, TransferSpeedColumn(), console=remarks, transient=True, disable=not remarks.is_terminal
    ) as bar:
        task = bar.add_task(plain(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total or None)
