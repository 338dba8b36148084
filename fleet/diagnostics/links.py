"""Keeping the results of link tests, and looking them up."""

from django.db.models import Max, Q, QuerySet
from pydantic import BaseModel

from fleet.diagnostics import link_failures
from fleet.diagnostics.kind import report_of
from fleet.diagnostics.link_failures import Dialled, Listened
from fleet.diagnostics.models import LinkTest
from fleet.inventory import invalidation
from fleet.inventory.models import Node
from fleet.jobs.models import Attempt
from fleet.serializers import from_row
from gpufleet import schemas
from gpufleet.states import Reason


class _Report(BaseModel):
    dialled: Dialled
    listened: Listened


def mbit_per_s_between(one: str, other: str) -> float | None:
    """Return the last measured speed between two nodes, by name: that of the slower direction.

    None if neither direction has ever been measured. A later test that could not connect changes nothing.
    """
    measured = LinkTest.objects.exclude(mbit_per_s=None).order_by("-pk").values_list("mbit_per_s", flat=True)
    directions = ((one, other), (other, one))
    last = [
        measured.filter(source__name=source, target__name=target).first() for source, target in directions
    ]
    return min((speed for speed in last if speed is not None), default=None)


def of_node(node: Node, latest: bool = False) -> QuerySet[LinkTest]:
    """Find the tests from and to a node: all, or each direction's latest among the nodes in the inventory."""
    found = LinkTest.objects.filter(Q(source=node) | Q(target=node))
    if latest:
        present = found.filter(source__retired_at=None, target__retired_at=None)
        last = present.values("source", "target").annotate(last=Max("pk")).values("last")
        found = LinkTest.objects.filter(pk__in=last)
    return found.select_related("source", "target")


def record(attempt: Attempt) -> str:
    """Keep both directions of an attempt that ran to its end. Return why the test failed, or ""."""
    if not Reason(attempt.reason).is_success:
        return ""
    reports = {launch.node: report_of(launch, _Report) for launch in attempt.launches.order_by("rank")}
    [(one, ours), (other, theirs)] = reports.items()
    if not (ours and theirs):
        return f"{other if ours else one} left no report that can be read."
    rows = [
        _keep(attempt, one, other, ours.dialled, theirs.listened),
        _keep(attempt, other, one, theirs.dialled, ours.listened),
    ]
    for row in [row for row in rows if row.failure]:
        row.target.note(f"The link test from {row.source}, job {attempt.job_id}, failed. {row.problem}")
    invalidation.touch(one.pk, other.pk)
    return " ".join(row.problem for row in rows if row.failure)


def _keep(attempt: Attempt, source: Node, target: Node, dialled: Dialled, listened: Listened) -> LinkTest:
    row = LinkTest(source=source, target=target, job=attempt.job, interface=listened.interface)
    row.address, row.port = dialled.address, dialled.port
    row.latency_ms, row.mbit_per_s = dialled.latency_ms, dialled.mbit_per_s
    if dialled.failure:
        row.failure, row.problem = link_failures.explain(dialled.failure, listened, source.name, target.name)
    elif not listened.interface:
        remedy = "Start its worker with the --address of the interface that jobs should use."
        row.warning = f"No interface of {target} has {row.address}, so NCCL and gloo pick their own. {remedy}"
    row.save()
    return row


def show(row: LinkTest) -> schemas.LinkTest:
    names = {"source": row.source.name, "target": row.target.name}
    return from_row(schemas.LinkTest, row, failure=row.failure or None, **names)
