"""Successive halving (Jamieson and Talwalkar): at each rung, the worse half of a sweep stops."""

import math
from collections.abc import Collection

# The share of its steps that an adapter has done at each rung. With these, a sweep of four or more that
# moves in step uses half of the samples at most. A third rung would save little, and would pick between
# the finalists while their curves can still cross.
RUNGS = (0.25, 0.5)


def rung_at(step: int, total_steps: int) -> int | None:
    """Return the rung at this step, if any. Where two fall on one step of a short run, return the first."""
    return next((rung for rung, share in enumerate(RUNGS) if 0 < step == int(share * total_steps)), None)


def goes_on(loss: float, peer_losses: Collection[float]) -> bool:
    """Tell whether a loss is in the better half, among the sweep's jobs that have reached this rung."""
    return sum(other < loss for other in peer_losses) < max(1, math.floor((len(peer_losses) + 1) / 2))
