"""Splits work among ranks and tunes how often they average. Pure, so every rank reaches the same plan."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

TIMES_KEPT = 5
MAX_SPEED_RATIO = 64
DEAD_BAND = 0.05
OVERHEAD_TARGET = 0.05
DIVERGENCE_LIMIT = 0.05
BLENDED_DIVERGENCE_LIMIT = 0.3
CALM_ROUNDS = 5
LR_DROP = 0.3


def recent(times_s: Sequence[float], newer_s: Sequence[float]) -> list[float]:
    return [*times_s, *newer_s][-TIMES_KEPT:]


def speed_ratios(times_s: Mapping[int, Sequence[float]], before: Mapping[int, float]) -> dict[int, float]:
    """Return how many times faster than the slowest each timed rank is, ignoring small changes."""
    means = {rank: max(fmean(times), 1e-9) for rank, times in times_s.items() if times}
    slowest_s = max(means.values(), default=0)
    ratios = {rank: min(slowest_s / mean_s, MAX_SPEED_RATIO) for rank, mean_s in means.items()}
    return {
        rank: before[rank] if rank in before and abs(ratio / before[rank] - 1) <= DEAD_BAND + 1e-9 else ratio
        for rank, ratio in ratios.items()
    }


def step_counts(anchor: int, ratios: Sequence[float], max_batch_diff: int | None = None) -> list[int]:
    counts = [max(1, round(anchor * ratio)) if ratio else 0 for ratio in ratios]
    fewest = min(filter(None, counts))
    return counts if max_batch_diff is None else [min(n, fewest + max_batch_diff) for n in counts]


def apportion(total: int, weights: Sequence[float], least: int = 1) -> list[int]:
    """Split `total` into whole shares in proportion to `weights`.

    Each is at least `least`, or a slow rank could never be timed again. If there is too little for that,
    the lightest get nothing. So does a weight of 0.
    """
    willing = [index for index, weight in enumerate(weights) if weight]
    takers = sorted(willing, key=lambda index: -weights[index])[: max(1, total // least)]
    per_weight = total / sum(weights[index] for index in takers)
    quotas = {index: weights[index] * per_weight for index in takers}
    shares = [int(quotas.get(index, 0)) for index in range(len(weights))]
    for index in sorted(takers, key=lambda index: shares[index] - quotas[index])[: total - sum(shares)]:
        shares[index] += 1
    for index in takers:
        while shares[index] < min(least, total):
            shares[shares.index(max(shares))] -= 1
            shares[index] += 1
    return shares


def consensus_weights(steps: Sequence[int], gamma: float) -> list[float]:
    powers = [float(n) ** gamma if n else 0.0 for n in steps]
    return [power / (sum(powers) or 1) for power in powers]


@dataclass(frozen=True)
class AnchorTuning:
    """The anchor, which is the slowest rank's steps in a window, and what decides the next one."""

    anchor: int
    divergences: Sequence[float] = ()
    calm_rounds_owed: int = 0
    lr: float | None = None


def with_divergence(tuning: AnchorTuning, divergence: float, limit: float) -> AnchorTuning:
    """Record a divergence, and pause the anchor's growth if replicas keep drifting further apart."""
    last = [*tuning.divergences, divergence][-3:]
    rising = len(last) == 3 and last[0] < last[1] < last[2] and last[2] > limit
    owed = CALM_ROUNDS if rising else max(0, tuning.calm_rounds_owed - 1)
    return replace(tuning, divergences=last, calm_rounds_owed=owed)


def retuned(
    tuning: AnchorTuning, slowest_step_s: float, average_s: float, lr: float, max_anchor: int
) -> AnchorTuning:
    anchor = tuning.anchor
    overhead = average_s / (anchor * slowest_step_s + average_s) if average_s else 0
    if tuning.lr is not None and lr < (1 - LR_DROP) * tuning.lr:
        anchor = max(1, anchor // 2)
    elif overhead > OVERHEAD_TARGET and not tuning.calm_rounds_owed:
        anchor = max(anchor + 1, round(anchor * min(overhead / OVERHEAD_TARGET, 2)))
    return replace(tuning, anchor=min(anchor, max_anchor), lr=lr)
