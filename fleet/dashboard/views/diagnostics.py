"""The part of a node's page that shows its selftests and link tests."""

from typing import Any

from fleet.cluster import reservations
from fleet.cluster.node_state import NodeView
from fleet.diagnostics import links, selftests
from fleet.inventory.models import Node
from fleet.jobs.models.jobs import ACTIVE
from fleet.planning import node_tests

EARLIER_SELFTESTS, EARLIER_LINKS = 5, 20


def results_of(view: NodeView) -> dict[str, Any]:
    node, name = view.node, view.node.name.lower()
    reports = [selftests.show(row) for row in node.selftests.order_by("-pk")[: 1 + EARLIER_SELFTESTS]]
    latest = list(links.of_node(node, latest=True))
    earlier = links.of_node(node).exclude(pk__in=[row.pk for row in latest]).order_by("-pk")[:EARLIER_LINKS]
    # Failures first, and then each peer's two directions together.
    latest.sort(
        key=lambda row: (not row.failure, (row.target if row.source == node else row.source).name, row.pk)
    )
    in_use = {card.gpu.index: card.speed for card in view.cards}
    return {
        "tests_under_way": [
            job
            for job in node_tests.active(*ACTIVE)
            if name in map(str.lower, job.handler.targets(job.parsed).nodes)
        ],
        "selftest": next(iter(reports), None),
        "selftest_cards": [(card, in_use.get(card.index)) for one in reports[:1] for card in one.cards],
        "earlier_selftests": reports[1:],
        "links": list(map(links.show, latest)),
        "earlier_links": list(map(links.show, earlier)),
    }


def choices_for(view: NodeView) -> dict[str, Any]:
    """Return what the forms that start tests offer."""
    others = Node.objects.filter(online=True, retired_at=None).exclude(pk=view.node.pk)
    return {
        "why_untestable": reservations.why_untestable(view),
        "peers": others.values_list("name", flat=True),
    }
