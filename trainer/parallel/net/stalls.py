"""Tells a hung rank from a slow one, by what all ranks report of their progress."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

# A rank whose Python threads can't run has its stack dumped after this share of the timeout.
GIL_SHARE = 0.6
LONGEST_BATCH_FACTOR = 5
FIRST_BATCH_FACTOR = 3
# Code that compiled once may compile again, for another shape.
RECOMPILE_FACTOR = 2


@dataclass(frozen=True)
class Pulse:
    ticks: int = 0
    """Rises with every sign of progress."""
    busy_s: float = 0
    """How long the rank has been working since the last one."""
    waiting_s: float = 0
    """How long it has been waiting for its peers."""
    is_first: bool = False
    """Whether it is in its first batch of training, or of evaluation."""
    longest_s: float = 0
    longest_first_s: float = 0
    stack: str = ""


def allowance_s(rank: int, pulses: Mapping[int, Pulse], timeout_s: float) -> float:
    """Return how long a rank may work without progress, given how long batches have taken on any rank."""
    longest_s = max(pulse.longest_s for pulse in pulses.values())
    first_s = max(pulse.longest_first_s for pulse in pulses.values())
    if pulses[rank].is_first:
        return max(FIRST_BATCH_FACTOR * timeout_s, LONGEST_BATCH_FACTOR * max(longest_s, first_s))
    return max(timeout_s, LONGEST_BATCH_FACTOR * longest_s, RECOMPILE_FACTOR * first_s)


def is_hung(rank: int, pulses: Mapping[int, Pulse], timeout_s: float, needs_waiter: bool = True) -> bool:
    """Tell whether a rank has overrun its allowance, and has kept a peer waiting for as long.

    So nothing is hung while all ranks are slow at once.
    """
    waited_s = max(pulse.waiting_s for pulse in pulses.values())
    stalled_s = min(pulses[rank].busy_s, waited_s) if needs_waiter else pulses[rank].busy_s
    return stalled_s > allowance_s(rank, pulses, timeout_s)


def holding_the_gil(last: Pulse, silent_s: float, dump: str) -> Pulse:
    """Return the pulse that a rank would send if it could, given faulthandler's dump of its stack."""
    frames = [line for line in dump.splitlines(keepends=True) if line.startswith("  ")]
    return replace(last, busy_s=silent_s, waiting_s=0, stack="".join(reversed(frames)))
