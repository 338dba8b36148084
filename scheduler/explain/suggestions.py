"""The smallest change to a waiting request that would start it now."""

import math
from collections.abc import Callable, Iterator
from dataclasses import fields, replace

import numpy as np

from ..feasibility import largest
from ..matching import Matcher
from ..model import HAS, Request
from ..node_arrays import Floats
from ..results import Explanation
from .format import count, listed, size

# How large a change it is to drop a constraint, on the scale where halving a size is 0.5.
_DROP_PIN, _DROP_TYPES, _DROP_LABELS, _SHARE_A_CARD = 0.3, 0.35, 0.4, 0.6

Change = tuple[float, str, Request]


def with_suggestion(explanation: Explanation, matcher: Matcher, room: Floats) -> Explanation:
    """Add a hint such as "At 18 GiB it would start now on birch.", if one change is enough."""

    def hosts(request: Request) -> list[str]:
        fitting = np.flatnonzero(
            Matcher(matcher.fleet, matcher.constraints._replace(request=request)).fit(room).nodes
        )
        enough = len(fitting) >= request.nodes
        return [matcher.fleet.nodes[column].name for column in fitting[: request.nodes]] if enough else []

    top_mb = int(room[matcher.fleet.free].max(initial=0))
    changes = [*_smaller(matcher.request, top_mb, hosts), *_looser(matcher.request, hosts)]
    if not changes:
        return explanation
    _, change, request = min(changes, key=lambda change: change[0])
    values = ((one.name, getattr(request, one.name)) for one in fields(request))
    return replace(
        explanation,
        suggestion=f"{change} it would start now on {listed(hosts(request))}.",
        suggested=tuple((name, value) for name, value in values if value != getattr(matcher.request, name)),
    )


def _smaller(request: Request, top_mb: int, hosts: Callable[[Request], list[str]]) -> Iterator[Change]:
    """Yield, for each size in the request, the least reduction that fits."""

    def most(field: str, values: range | list[int]) -> int | None:
        return largest(values, lambda value: bool(hosts(replace(request, **{field: value}))))  # type: ignore[arg-type]

    if request.gpus and request.gpu_fraction is None:
        asked_mb = request.vram_mb
        if mb := most("vram_mb", _round_sizes(asked_mb or top_mb + 1)):
            change = f"At {size(mb)}" if asked_mb else f"With a share of {size(mb)} instead of a whole card"
            yield 1 - mb / asked_mb if asked_mb else _SHARE_A_CARD, change, replace(request, vram_mb=mb)
    if gpus := most("gpus", range(1, request.gpus)):
        yield 1 - gpus / request.gpus, f"With {count(gpus, 'card')}", replace(request, gpus=gpus)
    if cpus := most("cpus", range(1, math.ceil(request.cpus))):
        yield 1 - cpus / request.cpus, f"With {count(cpus, 'CPU')}", replace(request, cpus=cpus)
    if mb := most("ram_mb", _round_sizes(request.ram_mb)):
        yield 1 - mb / request.ram_mb, f"With {size(mb)} of RAM", replace(request, ram_mb=mb)
    if nodes := most("nodes", range(1, request.nodes)):
        yield 1 - nodes / request.nodes, f"With {count(nodes, 'node')}", replace(request, nodes=nodes)


def _looser(request: Request, hosts: Callable[[Request], list[str]]) -> Iterator[Change]:
    """Yield each constraint whose removal makes the request fit."""
    needs = {key: value for key, value in request.labels.items() if value == HAS}
    for present, cost, change, looser in (
        (request.node, _DROP_PIN, f"Without the pin to {request.node}", replace(request, node=None)),
        (request.exclude, _DROP_LABELS, "With no node excluded", replace(request, exclude=())),
        (request.gpu_types, _DROP_TYPES, "With any type of card", replace(request, gpu_types=())),
        (request.labels != needs, _DROP_LABELS, "Without its labels", replace(request, labels=needs)),
    ):
        if present and hosts(looser):
            yield cost, change, looser


def _round_sizes(below_mb: int) -> range | list[int]:
    """List sizes to suggest: whole GiB if that is fine enough, as live readings seldom change those."""
    return range(1024, below_mb, 1024) if below_mb > 4096 else range(256, below_mb, 256)
