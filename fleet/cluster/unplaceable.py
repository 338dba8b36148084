"""Finding the jobs that no node can take, however long they wait, and what an admin can do about each."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import NamedTuple

from django.db.models import Count, Min
from django.urls import reverse
from django.utils import timezone

import scheduler
from fleet.accounts.models import User
from fleet.cluster import intervals, to_scheduler
from fleet.cluster.node_state import NodeView
from fleet.inventory.models import RefusedRequest
from fleet.jobs.kind import kind_named
from fleet.jobs.models import Job
from gpufleet.states import JobState
from gpufleet.units import show_duration

REFUSALS_SHOWN_FOR = timedelta(days=1)
# Jobs that can run nowhere soon are the oldest, so a long queue is not read to its end.
MOST_REQUESTS = 100
# Where pages refresh slowly to spare the server, an answer is kept for this many of their pauses.
KEPT_PAUSES, KEPT_FROM_PAUSE_S = 6, 0.25
_NAMES_LISTED = 3
_Nodes = Sequence[scheduler.Node]


class Stuck(NamedTuple):
    serious: bool
    what: str
    remedy: str
    subject: str
    url: str


@dataclass
class _Kept:
    found: list[Stuck]
    until_s: float


_kept = _Kept([], 0)


def note_refusal(owner: User, request: scheduler.Request, misfit: scheduler.Misfit) -> None:
    """Remember that a member's job was refused for want of hardware. A mistyped node is theirs to mend."""
    if not owner.is_superuser and misfit.field not in ("node", "exclude"):
        fields = {"request": to_scheduler.write_request(request), "at": timezone.now()}
        RefusedRequest.objects.update_or_create(user=owner, defaults=fields)


def find(fleet: list[NodeView]) -> list[Stuck]:
    """List the queued jobs that can run nowhere, and the members' requests that were lately refused."""
    pause_s = intervals.page_pause_s()
    if pause_s < KEPT_FROM_PAUSE_S or time.monotonic() > _kept.until_s:
        nodes = to_scheduler.nodes_of(fleet)
        _kept.found = [*_waiting(nodes), *_over_limits(), *_refused(nodes)]
        _kept.until_s = time.monotonic() + KEPT_PAUSES * pause_s
    return _kept.found


def _waiting(nodes: _Nodes) -> Iterator[Stuck]:
    alike = (
        Job.objects.filter(state=JobState.QUEUED, paused=False)
        .values_list("owner__username", "owner__is_superuser", "kind", "request")
        .annotate(first=Min("pk"), count=Count("pk"))
        .order_by("first")
    )
    serving = [_with_working_cards(node) for node in nodes if not node.unavailable]
    found: dict[tuple[str, tuple[str, str]], list[int]] = {}
    for name, is_admin, kind, stored, first, count in alike[:MOST_REQUESTS]:
        if kind_named(kind).tests_nodes:  # They also run on what is out of service.
            continue
        restricted = name if not is_admin and kind_named(kind).runs_code else None
        if cause := _cause(to_scheduler.read_request(stored), restricted, nodes, serving):
            found.setdefault((name, cause), [first, 0])[1] += count
    for (name, (why, remedy)), (first, count) in found.items():
        whose = f"of {name}, and {count - 1} more of theirs," if count > 1 else f"of {name}"
        yield Stuck(
            True, f"{whose} can run nowhere: {why}", remedy, f"Job {first}", reverse("job", args=[first])
        )


def _over_limits() -> Iterator[Stuck]:
    """List the queued jobs that by themselves are over a limit, as the planner has found."""
    over = Job.objects.filter(
        state=JobState.QUEUED, paused=False, wait__summary__endswith=scheduler.OVER_LIMIT
    )
    alike = over.values_list("owner__username", "wait__summary").annotate(first=Min("pk")).order_by("first")
    for name, summary, first in alike[:10]:
        what, remedy = f"of {name} can never start. {summary}", "Or ask its owner to change the job."
        yield Stuck(True, what, remedy, f"Job {first}", reverse("job", args=[first]))


def _with_working_cards(node: scheduler.Node) -> scheduler.Node:
    working = tuple(card for card in node.cards if not card.unavailable)
    return node if len(working) == len(node.cards) else replace(node, cards=working)


def _cause(
    request: scheduler.Request, user: str | None, nodes: _Nodes, serving: _Nodes
) -> tuple[str, str] | None:
    """Return why a request can run nowhere and the remedy, or None if some node in service could take it."""
    with_any_card, serving = serving, [node.able_to_run(request) for node in serving]
    open_nodes = [node for node in serving if user is None or node.open_to is None or user in node.open_to]
    if _fits(request, open_nodes):
        return None
    if _fits(request, serving):
        names = {node.name for node in open_nodes}
        closed = _able(request, [node for node in serving if node.name not in names])
        why = f"the hosts that fit it, such as {_listed(closed)}, don't isolate {user} or trust everyone."
        remedy = (
            "Run the worker with --run-as, or let jobs run as its own account with Trust everyone on its page"
        )
        return why, f"{remedy}, or: gpufleet nodes set {closed[0].name} --trust-everyone"
    if _fits(request, with_any_card):
        names_of = _listed(_able(request, with_any_card))
        return f"the cards that fit it, on {names_of}, can't train.", "The node's page says how to mend that."
    if misfit := scheduler.check_fit(request, nodes):
        return misfit.message, "Add or label a node that fits, or ask its owner to change the job."
    in_service = {node.name: len(node.cards) for node in serving}
    out = _able(request, [node for node in nodes if in_service.get(node.name) != len(node.cards)])
    states = [f"{node.name} {_why_out(node)}" for node in out[:_NAMES_LISTED]]
    return f"what fits it is out of service. {'; '.join(states)}.", "Put one back in service, or add a node."


def _why_out(node: scheduler.Node) -> str:
    return f"is {node.unavailable}" if node.unavailable else "has a card that is cordoned or faulty"


def _fits(request: scheduler.Request, nodes: _Nodes) -> bool:
    # Most requests fit most nodes, and a few are quicker to try than hundreds.
    return any(
        scheduler.check_fit(request, some) is None
        for some in ([nodes[:16], nodes] if nodes[16:] else [nodes])
    )


def _able(request: scheduler.Request, nodes: _Nodes) -> list[scheduler.Node]:
    """Return the first few of the nodes that could each take one node's part of the request."""
    part, found = replace(request, nodes=1), []
    for node in nodes:
        found += [node] * _fits(part, [node])
        if len(found) == _NAMES_LISTED:
            break
    return found or list(nodes[:1])


def _listed(nodes: _Nodes) -> str:
    return ", ".join(node.name for node in nodes)


def _refused(nodes: _Nodes) -> Iterator[Stuck]:
    recent = RefusedRequest.objects.filter(at__gt=timezone.now() - REFUSALS_SHOWN_FOR, user__is_active=True)
    for one in recent.select_related("user").order_by("-at")[:10]:
        if misfit := scheduler.check_fit(to_scheduler.read_request(one.request), nodes):
            ago = show_duration((timezone.now() - one.at).total_seconds())
            what = f"had a job refused {ago} ago, as it can run nowhere: {misfit.message}"
            yield Stuck(False, what, "If the lab needs this, add or label a node.", one.user.username, "")
