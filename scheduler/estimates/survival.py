"""Quantiles of run time from weighted runs, some of which are only known to be at least so long."""

import numpy as np

from ..node_arrays import Flags, Floats

_P90_LEVELS = np.linspace(0.86, 0.95, 10)
_MIDDLE_LEVELS = np.array([0.3, 0.5, 0.7])
_STEPS = np.linspace(0, 1, 16)
# The share of runs that a guess must gain to be worth moving a factor of e away from the median.
_MOVE_COST = 0.03


class Survival:
    """A weighted Kaplan-Meier curve. Weight left at its end goes to twice the longest time seen."""

    def __init__(self, seconds: Floats, weights: Floats, ended: Flags) -> None:
        order = np.lexsort((~ended, seconds))
        seconds, weights, ended = seconds[order], weights[order], ended[order]
        at_risk = weights[::-1].cumsum()[::-1]
        done = 1 - (1 - weights / at_risk)[ended].cumprod()
        self._seconds = np.concatenate([seconds[ended], 2 * seconds[-1:]])
        self._done = np.concatenate([[0.0], done, [1.0]])

    def quantiles(self, levels: Floats) -> Floats:
        return self._seconds[self._done.searchsorted(levels - 1e-9) - 1]

    def median(self) -> float:
        return float(self.quantiles(_MIDDLE_LEVELS)[1])

    def typical(self) -> float:
        """Return the median, moved within the 30th to 70th percentile if more runs are then within 2x.

        Run times come in clumps (crashes, trials, full runs), and a median between two suits neither.
        """
        low, median, high = self.quantiles(_MIDDLE_LEVELS).tolist()
        guesses = np.concatenate([[median], low * (high / low) ** _STEPS])
        near = self._done[self._seconds.searchsorted(2 * guesses, side="right")]
        near -= self._done[self._seconds.searchsorted(guesses / 2)]
        return float(guesses[(near - _MOVE_COST * np.abs(np.log(guesses / median))).argmax()])

    def high(self) -> float:
        """Return a smoothed p90: the geometric mean of nearby quantiles, since any one of them jumps."""
        return float(np.exp(np.log(self.quantiles(_P90_LEVELS)).sum() / len(_P90_LEVELS)))
