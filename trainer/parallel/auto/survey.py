"""Measures what a group's sums and compressions cost. All ranks run this together."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch
from torch import Tensor

from ..compression import CODECS, EXACT, Sparse
from ..net.collective import CollectiveGroup
from ..net.group import Group
from ..timing import Stopwatch
from .chooser import Link

# A sum that takes this long is limited by the link's bandwidth, so a larger one would tell no more.
_ENOUGH_S = 0.03
_FEWEST_VALUES, _MOST_VALUES = 16 * 1024, 16 * 1024**2
_ENCODED_VALUES = {"cpu": 64 * 1024, "cuda": 4 * 1024**2}
_REPEATS = 3


@dataclass(frozen=True)
class Survey:
    links: dict[str, Link]
    devices: dict[int, str]
    encode_s: dict[int, dict[str, float]]
    took_s: float


def survey(group: Group, values: int, topk_ratio: float) -> Survey:
    """Measure the group for a model of `values` trainable values."""
    began_s = time.monotonic()
    ranks = group.gather([group.device.type, _encode_s(group.device, values, topk_ratio)])
    devices = {rank: device for rank, (device, _) in zip(group.members, ranks, strict=True)}
    links: dict[str, Link] = {}
    if len(ranks) > 1:
        if isinstance(group, CollectiveGroup) and len(set(devices.values())) == 1:
            links["collective"] = _measure(group, group.sum, values)
        # The server sends every byte twice, so where bandwidth is the limit, its time is known.
        if all(4 * values / link.bytes_per_s < link.latency_s for link in links.values()):
            links["server"] = _measure(group, group.sum_on_server, values)
    encode_s = {rank: seconds for rank, (_, seconds) in zip(group.members, ranks, strict=True)}
    return Survey(links, devices, encode_s, time.monotonic() - began_s)


def _measure(group: Group, add_up: Callable[[Tensor, str, int], Tensor], values: int) -> Link:
    def seconds(length: int) -> float:
        """Time one sum. The ranks share the result, so they agree on when to stop, and start together."""
        payload = EXACT.encode(torch.zeros(length, device=group.device))
        began_s = time.perf_counter()
        group.run(partial(add_up, payload, "none", length))
        return float(max(group.gather(time.perf_counter() - began_s)))

    # The first of these also connects.
    latency_s = min(seconds(1) for _ in range(_REPEATS))
    most = min(values, _MOST_VALUES)
    length = min(most, _FEWEST_VALUES)
    while (taken_s := seconds(length) - latency_s) < _ENOUGH_S and length < most:
        length = min(most, 4 * length)
    # A link lets a first burst through faster than it can keep up, and a short probe may be held up.
    if taken_s < _ENOUGH_S or length == _FEWEST_VALUES:
        taken_s = median(seconds(length) for _ in range(_REPEATS)) - latency_s
    return Link(latency_s, 4 * length / max(taken_s, latency_s / 10))


def _encode_s(device: torch.device, values: int, topk_ratio: float) -> dict[str, float]:
    """Return how long each compression takes for the whole model, from a part of that size."""
    length = min(values, _ENCODED_VALUES[device.type])
    vector = torch.randn(length, device=device, generator=torch.Generator(device).manual_seed(0))
    found, watch = {}, Stopwatch(device)
    for name, codec in (("bf16", CODECS["bf16"]), ("topk", Sparse(topk_ratio))):
        times_s = []
        for _ in range(2):
            with watch.running():
                codec.decode(codec.encode(vector), length)
            times_s.append(watch.take())
        found[name] = min(times_s) * values / length
    return found
