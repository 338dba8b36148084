"""Cutting a step's rows into passes through the model. Any cut gives the same gradients."""

from collections.abc import Sequence


def cut(lengths: Sequence[int], max_tokens: int, pass_cost: float) -> list[list[int]]:
    """The indices of each pass's rows, longest first.

    A pass pads its rows to its longest. This is the cut with the fewest tokens in all, padding included,
    if each pass costs as much as `pass_cost` more. Only a pass of one row may exceed `max_tokens`.
    """
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    cost, end_of = [0.0] * (len(order) + 1), [0] * len(order)
    for start in reversed(range(len(order))):
        width = lengths[order[start]]
        last = min(len(order), start + max(1, max_tokens // width))
        end = end_of[start] = min(range(last, start, -1), key=lambda end: (end - start) * width + cost[end])
        cost[start] = pass_cost + (end - start) * width + cost[end]
    passes, start = [], 0
    while start < len(order):
        passes.append(order[start : end_of[start]])
        start = end_of[start]
    return passes
