"""Splits a step's rows into passes through the model. Any split gives the same gradients."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate


def cut(
    lengths: Sequence[int], max_tokens: int, pass_cost: float, heights: Sequence[int] = (), ranks: int = 1
) -> list[list[int]]:
    """Return the indices of each pass's rows, longest first.

    A pass pads its rows to its longest. This is the cut with the fewest tokens in all, padding included,
    if each pass costs as much as `pass_cost` more. Only a pass of one row may exceed `max_tokens`.
    `heights` has the number of sequences in each row, if not 1: a preference pair is one row of two.
    Several `ranks` are dealt whole rows, and each must keep to its part of `max_tokens`.
    """
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    above = [0, *accumulate(heights[row] if heights else 1 for row in order)]
    cost, end_of = [0.0] * (len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        width = lengths[order[start]]
        last = max(start + 1, bisect_right(above, above[start] + max_tokens // width) - 1)
        if ranks > 1:
            rows_each = max(1, max_tokens // ranks // (width * max(heights, default=1)))
            last = min(len(order), start + ranks * rows_each)
        end = end_of[start] = min(range(last, start, -1), key=lambda end: above[end] * width + cost[end])
        cost[start] = pass_cost + (above[end] - above[start]) * width + cost[end]
    passes, start = [], 0
    while start < len(order):
        passes.append(order[start : end_of[start]])
        start = end_of[start]
    return passes
