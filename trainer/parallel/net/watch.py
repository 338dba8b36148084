"""The coordinator's record of each rank's progress, and of the ranks that have hung."""

import time
from collections.abc import Collection
from dataclasses import dataclass

from gpufleet.units import show_duration

from . import stalls
from .stalls import Pulse

# A hang that ends the job, or costs it a node for good, is waited out for this many timeouts.
PATIENCE = 20


@dataclass(frozen=True)
class Hang:
    pulse: Pulse
    found_s: float

    @property
    def cause(self) -> str:
        stalled_s = self.pulse.busy_s + time.monotonic() - self.found_s
        return f"made no progress for {show_duration(stalled_s)}"


class Watch:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._pulses: dict[int, tuple[Pulse, float]] = {}
        self._dumps: dict[int, str] = {}
        self.hung: dict[int, Hang] = {}

    def heard(self, rank: int, pulse: Pulse) -> bool:
        """Record a pulse. Return True if the rank was hung, and has moved again."""
        self._pulses[rank] = (pulse, time.monotonic())
        self._dumps.pop(rank, None)
        woke = rank in self.hung and self.hung[rank].pulse.ticks != pulse.ticks
        if woke:
            del self.hung[rank]
        return woke

    def dumped(self, rank: int, text: str) -> None:
        """Record a piece of the stack of a rank that is alive, and whose Python threads can't run."""
        self._dumps[rank] = self._dumps.get(rank, "") + text

    def find_hung(self, present: Collection[int], members: Collection[int]) -> list[int]:
        """Return the ranks that are newly found to be hung."""
        pulses = {rank: self._pulse_of(rank) for rank in present if rank in self._pulses}
        # Nobody waits for a benched rank, or for the last one of a group whose others have hung.
        is_last = len(members) == 1 and any(rank in self.hung for rank in present)
        found = [
            rank
            for rank in pulses
            if rank not in self.hung
            and stalls.is_hung(rank, pulses, self._timeout_s, needs_waiter=rank in members and not is_last)
        ]
        self.hung |= {rank: Hang(pulses[rank], time.monotonic()) for rank in found}
        return found

    def is_past_hope(self, rank: int) -> bool:
        return time.monotonic() > self.hung[rank].found_s + PATIENCE * self._timeout_s

    def _pulse_of(self, rank: int) -> Pulse:
        pulse, heard_s = self._pulses[rank]
        if rank in self._dumps:
            return stalls.holding_the_gil(pulse, time.monotonic() - heard_s, self._dumps[rank])
        return pulse
