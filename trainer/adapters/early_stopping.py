"""Decides which adapters of a sweep continue past a rung."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpufleet import halving

from .adapter_state import AdapterState


class EarlyStopping:
    def __init__(self) -> None:
        self._losses: dict[tuple[str | None, int], dict[str, float]] = defaultdict(dict)

    def verdicts(self, adapters: Sequence[AdapterState]) -> Iterator[tuple[AdapterState, str]]:
        """Yield each waiting adapter whose local peers have caught up, with why it stops, or "" if not."""
        waiting = [
            (adapter, rung) for adapter in adapters if (rung := adapter.progress.waiting_at) is not None
        ]
        for adapter, rung in waiting:
            self._losses[adapter.config.early_stopping_group, rung][adapter.config.job] = (
                adapter.progress.val_loss or 0
            )
        ready = [(one, rung) for one, rung in waiting if not any(_is_behind(o, one, rung) for o in adapters)]
        for adapter, rung in ready:
            losses = _remote_losses(adapter, rung) | self._losses[adapter.config.early_stopping_group, rung]
            own = losses.pop(adapter.config.job)
            place = 1 + sum(loss < own for loss in losses.values())
            why = f"Stopped early: its validation loss was number {place} of {len(losses) + 1} at this point."
            yield adapter, "" if halving.goes_on(own, losses.values()) else why


def _is_behind(other: AdapterState, adapter: AdapterState, rung: int) -> bool:
    rung_step = int(halving.RUNGS[rung] * other.total_steps)
    return (
        other.config.early_stopping_group == adapter.config.early_stopping_group
        and other.progress.step < rung_step
    )


def _remote_losses(adapter: AdapterState, rung: int) -> dict[str, float]:
    """Read the losses that the server recorded for the sweep's jobs in other processes."""
    with contextlib.suppress(OSError, ValueError):
        if adapter.config.peer_losses:
            return dict(json.loads(adapter.config.peer_losses.read_bytes()).get(str(rung), {}))
    return {}
