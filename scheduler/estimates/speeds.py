"""Card speeds corrected by measured runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ..gpu_types import canonical_type, table_speed
from .commands import command_head
from .records import Run

# Start-up time dominates shorter runs, whatever the card.
_SHORTEST_S = 30.0
# The table counts for as much as one comparison of one run with one run.
_PRIOR_WEIGHT = 0.5
_MOST_RUNS = 8


@dataclass(frozen=True, slots=True)
class MeasuredSpeed:
    """A card type's speed relative to an RTX 4090, and the number of runs behind it."""

    speed: float
    runs: int


def refine_speeds(runs: Iterable[Run], priors: Mapping[str, float] | None = None) -> dict[str, MeasuredSpeed]:
    """Return speeds by canonical type, for types that completed the same work as another type.

    Least squares on log run time, with a term for each kind of work and a pull towards `priors`
    (by canonical type; the table by default). Simulated runs are ignored.
    """
    groups = [group for group in _log_times(runs).values() if len(group) > 1]
    types = sorted({card_type for group in groups for card_type in group})
    if not types:
        return {}
    prior = np.log([(priors or {}).get(card_type) or table_speed(card_type) for card_type in types])
    normal, target = _PRIOR_WEIGHT * np.eye(len(types)), _PRIOR_WEIGHT * prior
    for group in groups:
        at = [types.index(card_type) for card_type in group]
        weight = np.array([min(len(times), _MOST_RUNS) for times in group.values()], dtype=float)
        centred = np.diag(weight) - np.outer(weight, weight) / weight.sum()
        normal[np.ix_(at, at)] += centred
        target[at] -= centred @ np.array([np.median(times) for times in group.values()])
    speeds = np.exp(np.linalg.solve(normal, target))
    return {
        card_type: MeasuredSpeed(
            float(f"{speed:.3g}"), sum(len(group.get(card_type, ())) for group in groups)
        )
        for card_type, speed in zip(types, speeds, strict=True)
    }


def _log_times(runs: Iterable[Run]) -> dict[object, dict[str, list[float]]]:
    """Group the log run times of completed runs by work, and then by card type."""
    groups: dict[object, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        work, duration_s = run.work, run.duration_s or 0
        measured = run.card_type and not run.simulated and run.outcome == "completed" and not run.is_clipped
        if measured and duration_s >= _SHORTEST_S:
            key = (work.project, command_head(work.command), work.request.nodes, work.request.gpus)
            groups[key][canonical_type(run.card_type)].append(float(np.log(duration_s / (work.size or 1))))
    return groups
