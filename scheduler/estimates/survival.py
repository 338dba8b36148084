"""Quantiles of run time from weighted runs, some of which are only known to be at least so long."""

import numpy as np

from ..fleet import Flags, Floats


class Survival:
    """A weighted Kaplan-Meier curve. Weight left after the longest ended run goes to twice the longest seen."""

    def __init__(self, seconds: Floats, weights: Floats, ended: Flags) -> None:
        order = np.lexsort((~ended, seconds))
        seconds, weights, ended = seconds[order], weights[order], ended[order]
        at_risk = weights[::-1].cumsum()[::-1]
        done = 1 - (1 - weights * ended / at_risk).cumprod()
        self.seconds = np.append(seconds[ended], 2 * seconds[-1])
        self.done = np.append(done[ended], 1.0)

    def quantile(self, level: float) -> float:
        return float(self.seconds[self.done.searchsorted(level - 1e-9)])

    def done_by(self, seconds: Floats) -> Floats:
        return np.append(0.0, self.done)[self.seconds.searchsorted(seconds, side="right")]
