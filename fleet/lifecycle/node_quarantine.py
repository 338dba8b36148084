"""Taking a node out of service when it fails every job at once, and queueing those jobs again.

A streak of quick failures proves nothing by itself, as a broken sweep makes one too. There must also be
evidence from other nodes that the jobs were sound.
"""

from datetime import timedelta
from itertools import takewhile

from django.db.models import Max, QuerySet
from django.utils import timezone

import scheduler
from fleet.cluster import to_scheduler
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import Node
from fleet.jobs.models import Attempt, Job
from fleet.lifecycle.jobs import requeue_after_node_fault
from gpufleet.states import JobState, Reason

QUICK_S = 15.0
STREAK = 3
# Unrelated people's jobs fail for their own reasons too, so it takes more of those.
OWNERS, OWNERS_STREAK = 3, 5
LOOK_BACK = timedelta(hours=1)
_SUSPECT = (Reason.EXIT_CODE, Reason.SETUP_FAILED, Reason.NODE_FAULT, Reason.SUPERVISOR_LOST)


def review(seen: object = None) -> object:
    """Quarantine faulty nodes, if any attempt has ended since the call that returned `seen`."""
    latest = Attempt.objects.aggregate(latest=Max("ended_at"))["latest"]
    if latest != seen:
        suspects = _recent().filter(reason__in=_SUSPECT).values("launches__node")
        for node in Node.objects.filter(pk__in=suspects, quarantine_reason="", retired_at=None):
            streak = _streak(node)
            faults = list(takewhile(lambda attempt: attempt.reason == Reason.NODE_FAULT, streak))
            if len(faults) >= STREAK:
                _quarantine(node, faults, "it could not set them up")
            elif len(streak) >= STREAK and (evidence := _evidence(node, streak)):
                _quarantine(node, streak, evidence)
    return latest


def _recent() -> QuerySet[Attempt]:
    since = timezone.now() - LOOK_BACK
    return Attempt.objects.filter(ended_at__gt=since).select_related("job__owner", "job__project")


def _streak(node: Node) -> list[Attempt]:
    """Return the node's latest attempts, newest first, as far back as each failed there within seconds."""
    ended = _recent().filter(launches__node=node, ended_at__gt=node.trusted_since)
    streak: list[Attempt] = []
    for attempt in ended.exclude(state=JobState.CANCELLED).order_by("-ended_at")[:200]:
        if attempt.reason not in _SUSPECT or (attempt.duration_s or 0) > QUICK_S:
            break
        # One job's retries fail alike on any node.
        is_repeat = attempt.reason != Reason.NODE_FAULT and attempt.job_id in {one.job_id for one in streak}
        if attempt.request["nodes"] == 1 and not is_repeat:
            streak.append(attempt)
    return streak


def _signature(job: Job) -> tuple[object, ...]:
    program = scheduler.command_head(to_scheduler.work_of(job).command)
    return job.owner_id, job.project_id, job.spec.get("code"), program


def _evidence(node: Node, streak: list[Attempt]) -> str:
    """Say what shows that the node was at fault and not the jobs, or return an empty string."""
    first_placed, last_ended = min(attempt.placed_at for attempt in streak), streak[0].ended_at
    since_then = _recent().filter(ended_at__gt=first_placed)
    elsewhere = list(since_then.exclude(launches__node=node).order_by("-ended_at")[:200])
    # Jobs sent after the failures may have had their bug fixed, and jobs pinned here may need what is here.
    sent_before = [one for one in elsewhere if last_ended and one.job.submitted_at < last_ended]
    failed = [_signature(attempt.job) for attempt in streak if not attempt.request["node"]]
    for signature in {one for one in failed if failed.count(one) >= STREAK}:
        alike = [one for one in sent_before if _signature(one.job) == signature]
        if len(alike) >= 2 and all(attempt.state == JobState.SUCCEEDED for attempt in alike):
            return "the same kind of job succeeded on other nodes"
    people = len({attempt.job.owner_id for attempt in streak})
    if people >= OWNERS and len(streak) >= OWNERS_STREAK and elsewhere:
        all_fine = not any(attempt.reason in _SUSPECT for attempt in elsewhere)
        return f"they came from {people} people, and no other node failed any" if all_fine else ""
    return ""


def _quarantine(node: Node, streak: list[Attempt], evidence: str) -> None:
    reason = f"Quarantined: {len(streak)} jobs in a row failed here within seconds, and {evidence}."
    with exclusive():
        Node.objects.filter(pk=node.pk).update(quarantine_reason=f"{reason} The last: {streak[0].detail}")
        node.note(reason)
        for attempt in streak:
            if attempt.job.latest == attempt:
                note = f"Queued again, at no cost in retries: {node} was at fault. {reason}"
                requeue_after_node_fault(attempt.job_id, note)
        invalidation.touch(node.pk, plan=True)
