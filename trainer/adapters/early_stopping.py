"""Deciding which adapters of a sweep go on past a rung."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpufleet import halving

from .adapter_state import Member


class EarlyStopping:
    def __init__(self) -> None:
        self._losses: dict[tuple[str | None, int], dict[str, float]] = defaultdict(dict)

    def verdicts(self, members: Sequence[Member]) -> Iterator[tuple[Member, str]]:
        """For each waiting member whose peers here have caught up: why it stops, or "" if it goes on."""
        waiting = [(member, rung) for member in members if (rung := member.progress.waiting_at) is not None]
        for member, rung in waiting:
            self._losses[member.ticket.early_stopping_group, rung][member.ticket.job] = (
                member.progress.val_loss or 0
            )
        ready = [(one, rung) for one, rung in waiting if not any(_is_behind(o, one, rung) for o in members)]
        for member, rung in ready:
            losses = _from_elsewhere(member, rung) | self._losses[member.ticket.early_stopping_group, rung]
            own = losses.pop(member.ticket.job)
            place = 1 + sum(loss < own for loss in losses.values())
            why = f"Stopped early: its validation loss was number {place} of {len(losses) + 1} at this point."
            yield member, "" if halving.goes_on(own, losses.values()) else why


def _is_behind(other: Member, member: Member, rung: int) -> bool:
    rung_step = int(halving.RUNGS[rung] * other.total_steps)
    return (
        other.ticket.early_stopping_group == member.ticket.early_stopping_group
        and other.progress.step < rung_step
    )


def _from_elsewhere(member: Member, rung: int) -> dict[str, float]:
    """The server's record of the sweep's other processes."""
    with contextlib.suppress(OSError, ValueError):
        if member.ticket.peer_losses:
            return dict(json.loads(member.ticket.peer_losses.read_bytes()).get(str(rung), {}))
    return {}
