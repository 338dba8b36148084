"""The only module that changes the state of a job, an attempt or a launch.

Every function takes the lock, moves state by conditional UPDATE and records an event, so a repeated or
late call changes nothing.
"""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.db.models import Max
from django.utils import timezone

import scheduler
from fleet import news
from fleet.accounts.models import User
from fleet.adapters import registry
from fleet.inventory.overview import NodeView
from fleet.jobs import broker, ledger, outcomes
from fleet.jobs.models import Attempt, Decision, Event, Job, Launch
from fleet.jobs.planning import usage
from fleet.locking import exclusive
from fleet.web.errors import Gone, Refusal
from gpufleet import wire
from gpufleet.states import JobState, LaunchState, Reason

QUEUED, RUNNING = JobState.QUEUED, JobState.RUNNING


def record(job_id: int, kind: str, text: str) -> None:
    Event.objects.create(job_id=job_id, kind=kind, text=text)
    news.changed("jobs", f"job.{job_id}")


def enqueue(job: Job, parent_ids: Sequence[int], notes: Sequence[str]) -> None:
    with exclusive():
        job.save()
        record(job.pk, "submitted", f"Submitted by {job.owner}.")
        for note in notes:
            record(job.pk, "notice", note)
        if parent_ids:
            job.parents.set(parent_ids)
            # Under the lock, a parent that fails now is seen either here or by its own ending.
            for parent in job.parents.filter(state__in=[JobState.FAILED, JobState.CANCELLED]):
                _cancel_descendants(parent)
            job.refresh_from_db()
        news.changed(plan=True)


def start(
    job_id: int,
    parts: Sequence[tuple[NodeView, scheduler.Allocation]],
    placement: dict[str, Any],
    quote: scheduler.Estimate | None,
) -> bool:
    """Give a queued job an attempt, with a launch for each of `parts`. False if the plan is out of date."""
    with exclusive():
        if not all(ledger.still_fits(view, allocation) for view, allocation in parts):
            return False
        if not Job.objects.filter(pk=job_id, state=QUEUED).update(state=RUNNING, wait={}):
            return False
        job = Job.objects.get(pk=job_id)
        cards = [ledger.cards_of(view)[use.index] for view, allocation in parts for use in allocation.cards]
        slowest = min(cards, key=lambda card: card.speed, default=None)
        attempt = job.attempts.create(
            number=(job.attempts.aggregate(last=Max("number"))["last"] or 0) + 1,
            request=job.request,
            master_port=_free_port(job_id),
            card_type=slowest.gpu.type if slowest else "",
            speed=slowest.speed if slowest else None,
            simulated=any(card.gpu.simulated for card in cards),
            quoted_p50_s=quote.p50_s if quote else None,
            quoted_p90_s=quote.p90_s if quote else None,
        )
        Decision.objects.create(attempt=attempt, placement=placement)
        for rank, (view, allocation) in enumerate(parts):
            launch = attempt.launches.create(
                node=view.node,
                rank=rank,
                cpus=allocation.cpus,
                ram_mb=allocation.ram_mb,
                lease_s=settings.LEASE_S if job.has_retries_left else None,
            )
            ledger.book(view, launch, allocation)
            broker.send(wire.LAUNCH_TASK, launch)
        record(job_id, "placed", placement["summary"])
        news.changed("nodes")
    return True


def _free_port(job_id: int) -> int:
    ports: range = settings.GANG_PORTS
    taken = set(Attempt.objects.filter(state=RUNNING).values_list("master_port", flat=True))
    in_turn = (ports[(job_id + step) % len(ports)] for step in range(len(ports)))
    return next((port for port in in_turn if port not in taken), ports[job_id % len(ports)])


def claim(launch: Launch, nonce: str) -> None:
    """Hand a launch to one worker folder, for good. This is why no launch runs twice."""
    with exclusive():
        Launch.objects.filter(pk=launch.pk, state=LaunchState.PENDING).update(
            state=LaunchState.PREPARING, nonce=nonce
        )
        launch.refresh_from_db()
    if launch.state == LaunchState.ENDED:
        raise Gone("This launch has ended.")
    if launch.nonce != nonce:
        raise Refusal("The worker has lost its record of this launch, so how it ended is unknown.")


def cancel(job: Job, by: User) -> None:
    """A running job ends once its processes are gone. An ended one stays as it is."""
    detail = f"Cancelled by {by}."
    with exclusive():
        if _end_job(job.pk, QUEUED, JobState.CANCELLED, Reason.CANCELLED, detail):
            _cancel_descendants(Job.objects.get(pk=job.pk))
        elif Job.objects.filter(pk=job.pk, state=RUNNING, cancel_requested=False).update(
            cancel_requested=True
        ):
            stop(job.pk, Reason.CANCELLED, detail)


def stop(job_id: int, reason: Reason, detail: str) -> None:
    """Ask a job's running attempt to stop, with its grace."""
    with exclusive():
        launches = list(
            Launch.objects.live().filter(attempts__job=job_id, attempts__state=RUNNING, stop_reason="")
        )
        if launches:
            record(job_id, "stopping", f"Stopping. {detail}")
        for launch in launches:
            _stop_launch(launch, reason, detail)


def _stop_launch(launch: Launch, reason: Reason, detail: str) -> None:
    if (
        not Launch.objects.live()
        .filter(pk=launch.pk, stop_reason="")
        .update(stop_reason=reason, stop_detail=detail)
    ):
        return
    if not take_back(launch, reason, detail):
        broker.send(wire.STOP_TASK, launch)


def take_back(launch: Launch, reason: Reason, detail: str) -> bool:
    """End a launch that no worker has claimed. It has not run, and now it never can."""
    with exclusive():
        launch.refresh_from_db()
        if launch.state != LaunchState.PENDING:
            return False
        ending = wire.Ending(reason=reason, detail=detail)
        exited(launch, ending)
        ended(launch)
    return True


def started(launch: Launch, age_s: float) -> None:
    with exclusive():
        if not _advance(launch, LaunchState.RUNNING):
            return
        at = timezone.now() - timedelta(seconds=age_s)
        for attempt in launch.attempts.filter(state=RUNNING, started_at=None):
            Attempt.objects.filter(pk=attempt.pk).update(started_at=max(at, attempt.placed_at))
            Job.objects.filter(pk=attempt.job_id, started_at=None).update(
                started_at=max(at, attempt.placed_at)
            )
            record(attempt.job_id, "started", f"Attempt {attempt.number} started on {launch.node}.")


def exited(launch: Launch, ending: wire.Ending) -> None:
    """The launch's processes are gone, so its cards are free. Its log and files may still be on their way."""
    with exclusive():
        if not _advance(
            launch, LaunchState.EXITED, reason=ending.reason, exit_code=ending.exit_code, stuck=""
        ):
            return
        ledger.release(launch)
        news.changed("nodes", plan=True)
        if launch.abandoned:
            return
        if ending.duration_s is not None:
            launch.attempts.filter(state=RUNNING).update(duration_s=ending.duration_s)
        if ending.reason != Reason.COMPLETED:
            # A job that fails while it is being stopped has been stopped.
            reason = Reason(launch.stop_reason or ending.reason)
            _blame(launch, reason, launch.stop_detail or ending.detail, ending.exit_code)


def ended(launch: Launch) -> None:
    """The server has all that the launch produced."""
    with exclusive():
        if _advance(launch, LaunchState.ENDED):
            _settle(launch)


def fail_results(launch: Launch, reason: Reason, detail: str) -> None:
    """The launch exited 0, but what it produced is no good."""
    with exclusive():
        _blame(launch, reason, detail, launch.exit_code)


def abandon(launch: Launch, detail: str) -> None:
    """Stop waiting for a silent node. The launch keeps its cards until the node says that it is gone."""
    with exclusive():
        if take_back(launch, Reason.HANDED_BACK, detail):
            return
        if Launch.objects.live().filter(pk=launch.pk, abandoned=False).update(abandoned=True):
            Launch.objects.filter(pk=launch.pk, stop_reason="").update(
                stop_reason=Reason.NODE_LOST, stop_detail=detail
            )
            _blame(launch, Reason.NODE_LOST, detail, None)
            _settle(launch)


def write_off(launch: Launch) -> None:
    """End a launch whose node will never report again."""
    with exclusive():
        abandon(launch, f"{launch.node} was retired.")
        launch.refresh_from_db()
        exited(launch, wire.Ending(reason=Reason.NODE_LOST))
        ended(launch)


def revive(job_id: int, note: str) -> None:
    """Queue a failed job again because its node was at fault. This happens to a job once at most."""
    with exclusive():
        if Job.objects.filter(
            pk=job_id, state=JobState.FAILED, cancel_requested=False, revived=False
        ).exists():
            cleared = {"reason": "", "detail": "", "exit_code": None, "ended_at": None}
            _requeue(job_id, JobState.FAILED, note, revived=True, **cleared)
            news.changed(plan=True)


def _advance(launch: Launch, state: LaunchState, **fields: Any) -> bool:
    earlier = list(LaunchState)[: state.order]
    if not Launch.objects.filter(pk=launch.pk, state__in=earlier).update(state=state, **fields):
        return False
    for name, value in {"state": state, **fields}.items():
        setattr(launch, name, value)
    return True


def _blame(launch: Launch, reason: Reason, detail: str, exit_code: int | None) -> None:
    """Keep the first cause, and stop the rest of the gang."""
    for attempt in launch.attempts.filter(state=RUNNING, reason=""):
        peers = list(attempt.launches.exclude(pk=launch.pk))
        named = f"On {launch.node}: {detail}" if peers and not launch.stop_reason else detail
        Attempt.objects.filter(pk=attempt.pk).update(reason=reason, detail=named, exit_code=exit_code)
        for peer in peers:
            _stop_launch(peer, Reason.PEER_FAILED, f"Its part on {launch.node} ended.")


def _settle(launch: Launch) -> None:
    """Conclude each of the launch's attempts that waits for no other launch."""
    for attempt in launch.attempts.filter(state=RUNNING).select_related("job"):
        if not attempt.launches.live().filter(abandoned=False).exists():
            _conclude(attempt)


def _conclude(attempt: Attempt) -> None:
    job = attempt.job
    if not attempt.reason:
        attempt.reason, attempt.exit_code = Reason.COMPLETED, 0
    reason = Reason(attempt.reason)
    state = {Reason.COMPLETED: JobState.SUCCEEDED, Reason.CANCELLED: JobState.CANCELLED}.get(
        reason, JobState.FAILED
    )
    attempt.ended_at = timezone.now()
    if not Attempt.objects.filter(pk=attempt.pk, state=RUNNING).update(
        state=state, reason=reason, exit_code=attempt.exit_code, ended_at=attempt.ended_at
    ):
        return
    usage.charge(attempt)
    outcome = outcomes.outcome_of(job, attempt)
    if outcome.state == QUEUED:
        _requeue(job.pk, RUNNING, f"{attempt.detail} {outcome.note}".strip(), **outcome.changes)
    elif outcome.state == JobState.SUCCEEDED:
        _end_job(job.pk, RUNNING, outcome.state, reason, "", 0)
        job.children.filter(state=QUEUED).update(queued_at=timezone.now())
        if job.parsed.kind == "adapter":
            registry.register(attempt)
    else:
        reason = Reason.CANCELLED if outcome.state == JobState.CANCELLED else reason
        _end_job(job.pk, RUNNING, outcome.state, reason, attempt.detail, attempt.exit_code)
        job.state = outcome.state
        _cancel_descendants(job)
    news.changed(plan=True)


def _requeue(job_id: int, was: JobState, note: str, **changes: Any) -> None:
    if Job.objects.filter(pk=job_id, state=was).update(
        state=QUEUED, queued_at=timezone.now(), forecast={}, **changes
    ):
        record(job_id, "requeued", note)


def _end_job(
    job_id: int, was: JobState, state: JobState, reason: Reason, detail: str, exit_code: int | None = None
) -> bool:
    moved = Job.objects.filter(pk=job_id, state=was).update(
        state=state, reason=reason, detail=detail, exit_code=exit_code, ended_at=timezone.now(), forecast={}
    )
    if moved:
        record(job_id, state, detail or "Succeeded.")
        news.changed(plan=True)
    return bool(moved)


def _cancel_descendants(job: Job) -> None:
    ended_badly = [(job.pk, job.state)]
    for parent_id, state in ended_badly:
        fate = "failed" if state == JobState.FAILED else "was cancelled"
        detail = f"It was to run after job {parent_id}, which {fate}."
        for child_id in Job.objects.filter(parents=parent_id, state=QUEUED).values_list("pk", flat=True):
            if _end_job(child_id, QUEUED, JobState.CANCELLED, Reason.PARENT_FAILED, detail):
                ended_badly.append((child_id, JobState.CANCELLED))
