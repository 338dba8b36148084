"""The chart of how each rank of a data-parallel attempt spent its time."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gpufleet import schemas


@dataclass(frozen=True)
class Slice:
    """An interval of one rank. Its position is in percent of the run; its activities, of the interval."""

    left: float
    width: float
    computing: float
    averaging: float


def timelines(parallel: schemas.Parallel, moments: list[Any]) -> list[tuple[schemas.Rank, list[Slice]]]:
    """Return each rank's slices. `moments` holds times, each with the ranks' totals until then."""
    now = {str(one.rank): [one.compute_s, one.average_s, one.idle_s] for one in parallel.ranks}
    every: list[Any] = [[0, {}], *moments, [parallel.elapsed_s, now]]
    spans = list(pairwise(every))
    whole_s = parallel.elapsed_s or 1
    found = []
    for rank in parallel.ranks:
        slices = []
        for (from_s, before), (to_s, after) in spans:
            times = zip(after.get(str(rank.rank), ()), before.get(str(rank.rank), (0, 0, 0)), strict=False)
            spent = [max(0, late - early) for late, early in times]
            if sum(spent) > 0.02 and to_s > from_s:
                extent = (from_s / whole_s, (to_s - from_s) / whole_s)
                shares = (*extent, spent[0] / sum(spent), spent[1] / sum(spent))
                slices.append(Slice(*(round(100 * share, 1) for share in shares)))
        found.append((rank, slices))
    return found
