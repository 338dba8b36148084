"""Whether an inventory could ever run a request, and the nearest request that it could."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from . import wording
from .cards import nominal_mb
from .demand import Ask, Demand
from .fleet import CPU, RAM, UNLIMITED, Fleet
from .model import Node, Request, Settings
from .results import Misfit
from .wording import count, listed, size


def check_fit(request: Request, nodes: Iterable[Node]) -> Misfit | None:
    """None if these nodes could run the request once empty and in service; else what is at fault."""
    return misfit_on(Fleet(nodes, Settings()), request)


def largest_vram_mb(request: Request, nodes: Iterable[Node]) -> int | None:
    """The most `vram_mb` with which the request could ever run; None if no size would do."""
    fleet = Fleet(nodes, Settings())
    return largest(_vram_sizes(fleet), lambda mb: _ever(fleet, replace(request, vram_mb=mb)))


def largest_ram_mb(request: Request, nodes: Iterable[Node]) -> int | None:
    """The most `ram_mb` with which the request could ever run; None if no size would do."""
    fleet = Fleet(nodes, Settings())
    return largest(range(1, int(UNLIMITED)), lambda mb: _ever(fleet, replace(request, ram_mb=mb)))


def largest(values: Sequence[int], works: Callable[[int], bool]) -> int | None:
    """The last of rising `values` that works, given that none works after one that fails."""
    if not values or not works(values[0]):
        return None
    return values[bisect_left(values, True, lo=1, key=lambda value: not works(value)) - 1]


def misfit_on(fleet: Fleet, request: Request) -> Misfit | None:
    """Adds the request's fields one at a time, and blames the first that leaves no node."""
    if _ever(fleet, request):
        return None
    if not fleet.nodes:
        return Misfit("nodes", "The fleet has no nodes yet; start a worker first.")
    return _wrong_place(fleet, request) or _wrong_cards(fleet, request) or _too_much(fleet, request)


def _wrong_place(fleet: Fleet, request: Request) -> Misfit | None:
    if request.node is not None and request.node not in fleet.column:
        return Misfit(
            "node", f"No node is named {request.node}; the fleet has {listed(list(fleet.column), 8)}."
        )
    if request.node is not None and request.nodes > 1:
        return Misfit("nodes", f"A job pinned to {request.node} can have 1 node, not {request.nodes}.")
    if Demand(fleet, Ask(request)).wanted.any():
        return None
    nodes = [node for node in fleet.nodes if request.node in (None, node.name)]
    known = sorted({f"{key}={value}" for node in nodes for key, value in node.labels.items()})
    subject = f"{request.node} does not have" if request.node else "No node has"
    return Misfit(
        "labels", f"{subject} {wording.labels(request)}; labels in use: {listed(known, 8) or 'none'}."
    )


def _wrong_cards(fleet: Fleet, request: Request) -> Misfit | None:
    if not request.gpus:
        return None
    scope = _scope(request)
    any_card = Request(gpus=1, cpus=0, labels=request.labels, node=request.node)
    if not _ever(fleet, any_card):
        return Misfit("gpus", f"No node{scope} has a card; the largest request that fits is gpus: 0.")
    typed = replace(any_card, gpu_types=request.gpu_types)
    if not _ever(fleet, typed):
        kinds = np.unique(fleet.kind[:, Demand(fleet, Ask(typed)).wanted])
        types = listed(sorted({fleet.kinds[kind].type for kind in kinds if kind}), 8)
        return Misfit(
            "gpu_types", f"No node{scope} has a {' or '.join(request.gpu_types)} card; there are {types}."
        )
    most = largest(range(1, fleet.width + 1), lambda gpus: _ever(fleet, replace(typed, gpus=gpus))) or 0
    if request.gpus > most:
        wanted = count(request.gpus, f"{' or '.join(request.gpu_types)} card".strip())
        return Misfit(
            "gpus", f"No node{scope} has {wanted}; the largest request that fits is gpus: {most} per node."
        )
    sized = replace(request, nodes=1, cpus=0, ram_mb=0)
    if _ever(fleet, sized):
        return None
    most_mb = largest(_vram_sizes(fleet), lambda mb: _ever(fleet, replace(sized, vram_mb=mb)))
    if most_mb is None:
        return Misfit(
            "vram", "The memory of the suitable cards is unknown; leave out vram to ask for whole cards."
        )
    wanted = wording.cards_wanted(request)
    return Misfit(
        "vram", f"No node{scope} can give {wanted}; the largest request that fits is {_vram(most_mb)}."
    )


def _too_much(fleet: Fleet, request: Request) -> Misfit:
    one = replace(request, nodes=1)
    subject = f"No node{_scope(request)}{' with such cards' if request.gpus else ''}"
    best = "the largest request that fits is"
    if not _ever(fleet, replace(one, ram_mb=0)):
        most = fleet.capacity[CPU, _hosts(fleet, replace(one, cpus=0, ram_mb=0))].max(initial=0) / 1000
        return Misfit("cpus", f"{subject} has {count(request.cpus, 'CPU')}; {best} cpus: {most:g}.")
    if not _ever(fleet, one):
        top_mb = int(min(request.ram_mb, fleet.capacity[RAM].max()))
        most_mb = largest(range(top_mb + 1), lambda mb: _ever(fleet, replace(one, ram_mb=mb))) or 0
        return Misfit(
            "ram", f"{subject} can give {size(request.ram_mb)} of RAM; {best} ram: {size(most_mb)}."
        )
    hosts = len(_hosts(fleet, one))
    return Misfit(
        "nodes", f"Only {count(hosts, 'node')} can give {wording.wanted(one)}; {best} nodes: {hosts}."
    )


def _vram(mb: int) -> str:
    return f"vram: {size(mb)}" + (f" ({mb:,} MiB)" if mb % 512 == 0 else "")


def _scope(request: Request) -> str:
    if request.node:
        return f" named {request.node}"
    return f" with {wording.labels(request)}" if request.labels else ""


def _vram_sizes(fleet: Fleet) -> range:
    return range(1, max(nominal_mb(kind.total_mb or 0) for kind in fleet.kinds) + 1)


def _hosts(fleet: Fleet, request: Request) -> list[int]:
    demand = Demand(fleet, Ask(request))
    return [int(column) for column in np.flatnonzero(demand.fit(fleet.capacity, among=demand.wanted).nodes)]


def _ever(fleet: Fleet, request: Request) -> bool:
    demand = Demand(fleet, Ask(request))
    return demand.fits(fleet.capacity, demand.wanted)
