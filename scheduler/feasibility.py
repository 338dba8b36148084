"""Whether an inventory could ever run a request, and the nearest request that it could."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from .explain.format import (
    count,
    describe_cards,
    describe_node,
    describe_request,
    label_list,
    listed,
    missing_features,
    size,
    why_lacking,
)
from .gpu_types import nominal_mb
from .matching import Constraints, Matcher
from .model import Node, Request, Settings
from .node_arrays import CPU, RAM, UNLIMITED, NodeArrays
from .results import Misfit

_BEST = "the largest request that fits is"


def check_fit(request: Request, nodes: Iterable[Node]) -> Misfit | None:
    """Return why these nodes could never run the request, even empty and in service; None if they could."""
    return misfit_on(NodeArrays(nodes, Settings()), request)


def largest_vram_mb(request: Request, nodes: Iterable[Node]) -> int | None:
    """Return the most `vram_mb` with which the request could ever run; None if no size would do."""
    fleet = NodeArrays(nodes, Settings())
    return largest(_vram_sizes(fleet), lambda mb: _can_ever_fit(fleet, replace(request, vram_mb=mb)))


def largest_ram_mb(request: Request, nodes: Iterable[Node]) -> int | None:
    """Return the most `ram_mb` with which the request could ever run; None if no size would do."""
    fleet = NodeArrays(nodes, Settings())
    return largest(range(1, int(UNLIMITED)), lambda mb: _can_ever_fit(fleet, replace(request, ram_mb=mb)))


def largest(values: Sequence[int], works: Callable[[int], bool]) -> int | None:
    """Find the last of rising `values` that works, given that none works after one that fails."""
    if not values or not works(values[0]):
        return None
    return values[bisect_left(values, True, lo=1, key=lambda value: not works(value)) - 1]


def misfit_on(fleet: NodeArrays, request: Request) -> Misfit | None:
    """Return the first field of the request that rules out every node; None if the request can fit."""
    if _can_ever_fit(fleet, request):
        return None
    if not fleet.nodes:
        return Misfit("nodes", "The fleet has no nodes yet; start a worker first.")
    return _wrong_place(fleet, request) or _wrong_cards(fleet, request) or _too_much(fleet, request)


def _wrong_place(fleet: NodeArrays, request: Request) -> Misfit | None:
    if request.node is not None and request.node not in fleet.column:
        return Misfit(
            "node", f"No node is named {request.node}; the fleet has {listed(list(fleet.column), 8)}."
        )
    if request.node is not None and request.nodes > 1:
        return Misfit("nodes", f"A job pinned to {request.node} can have 1 node, not {request.nodes}.")
    if Matcher(fleet, Constraints(request)).wanted.any():
        return None
    if Matcher(fleet, Constraints(replace(request, exclude=()))).wanted.any():
        return Misfit("exclude", "Every node that could take it is excluded; exclude fewer.")
    nodes = [node for node in fleet.nodes if request.node in (None, node.name)]
    wanted = set(label_list(request.labels))
    if labelled := [node for node in nodes if wanted <= set(label_list(node.labels))]:
        nearest = min(labelled, key=lambda node: len(missing_features(request, node.labels)))
        lacking, why = missing_features(request, nearest.labels), why_lacking(request, nearest)
        subject = f"{request.node} lacks" if request.node else "No node that could take it has"
        return Misfit("", f"{subject} {lacking}." + f" On {nearest.name}, {why}." * bool(why))
    known = sorted({label for node in nodes for label in label_list(node.labels)})
    subject = f"{request.node} is not" if request.node else "No node is"
    in_use = f"the labels in use are {listed(known, 8)}" if known else "no labels are in use"
    return Misfit("labels", f"{subject} labelled {', '.join(sorted(wanted))}; {in_use}.")


def _wrong_cards(fleet: NodeArrays, request: Request) -> Misfit | None:
    if not request.gpus:
        return None
    any_card = Request(gpus=1, cpus=0, labels=request.labels, node=request.node, exclude=request.exclude)
    if not _can_ever_fit(fleet, any_card):
        return _too_large("gpus", request, "a card", "0")
    typed, types = replace(any_card, gpu_types=request.gpu_types), " or ".join(request.gpu_types)
    if not _can_ever_fit(fleet, typed):
        kinds = np.unique(fleet.kind[:, Matcher(fleet, Constraints(typed)).wanted])
        known = listed(sorted({fleet.kinds[kind].type for kind in kinds if kind}), 8)
        return Misfit("gpu_types", f"{_lacks(request)} a card of type {types}, only {known}.")
    most = (
        largest(range(1, fleet.width + 1), lambda gpus: _can_ever_fit(fleet, replace(typed, gpus=gpus))) or 0
    )
    if request.gpus > most:
        return _too_large("gpus", request, count(request.gpus, f"{types} card".strip()), f"{most} per node")
    sized = replace(request, nodes=1, cpus=0, ram_mb=0)
    if _can_ever_fit(fleet, sized):
        return None
    most_mb = largest(_vram_sizes(fleet), lambda mb: _can_ever_fit(fleet, replace(sized, vram_mb=mb)))
    if most_mb is None:
        return Misfit(
            "vram", "The memory of the suitable cards is unknown; leave out vram to ask for whole cards."
        )
    in_mb = f" ({most_mb:,} MiB)" if most_mb % 512 == 0 else ""
    return _too_large("vram", request, describe_cards(request), size(most_mb) + in_mb)


def _too_much(fleet: NodeArrays, request: Request) -> Misfit:
    one = replace(request, nodes=1)
    beside = f" as well as {describe_cards(request)}" if request.gpus else ""
    if not _can_ever_fit(fleet, replace(one, ram_mb=0)):
        most = fleet.installed[CPU, _hosts(fleet, replace(one, cpus=0, ram_mb=0))].max(initial=0) / 1000
        return _too_large("cpus", request, count(request.cpus, "CPU") + beside, f"{most:g}")
    if not _can_ever_fit(fleet, one):
        top_mb = int(min(request.ram_mb, fleet.installed[RAM].max()))
        most_mb = largest(range(top_mb + 1), lambda mb: _can_ever_fit(fleet, replace(one, ram_mb=mb))) or 0
        return _too_large("ram", request, f"{size(request.ram_mb)} of RAM{beside}", size(most_mb))
    hosts = len(_hosts(fleet, one))
    return Misfit(
        "nodes", f"Only {count(hosts, 'node')} can give {describe_request(one)}; {_BEST} nodes: {hosts}."
    )


def _too_large(field: str, request: Request, wanted: str, most: str) -> Misfit:
    return Misfit(field, f"{_lacks(request)} {wanted}; {_BEST} {field}: {most}.")


def _lacks(request: Request) -> str:
    if request.node:
        return f"{request.node} can't give"
    return f"No {describe_node(request)} can give"


def _vram_sizes(fleet: NodeArrays) -> range:
    return range(1, max(nominal_mb(kind.total_mb or 0) for kind in fleet.kinds) + 1)


def _hosts(fleet: NodeArrays, request: Request) -> list[int]:
    matcher = Matcher(fleet, Constraints(request), if_mended=True)
    return [
        int(column) for column in np.flatnonzero(matcher.fit(fleet.installed, among=matcher.wanted).nodes)
    ]


def _can_ever_fit(fleet: NodeArrays, request: Request) -> bool:
    matcher = Matcher(fleet, Constraints(request), if_mended=True)
    return matcher.fits(fleet.installed, matcher.wanted)
