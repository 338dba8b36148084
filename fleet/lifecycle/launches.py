"""A launch's states: from its claim to its end, and stopping it on the way."""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from django.db.models import Q
from django.utils import timezone

from fleet.cluster import gpu_accounting, reservations
from fleet.core import sql
from fleet.core.errors import Gone, Refusal
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.jobs.models import Attempt, Job, Launch
from fleet.jobs.storage import inherited, log_files, resuming
from fleet.lifecycle.jobs import RUNNING, conclude, record
from fleet.messaging import publisher
from gpufleet import logtext, wire
from gpufleet.states import JobState, LaunchState, Reason


def claim(launch: Launch, nonce: str) -> None:
    """Hand a launch to one worker folder, for good. This is why no launch runs twice."""
    with exclusive():
        if not _advance(launch, LaunchState.PREPARING, nonce=nonce):
            launch.refresh_from_db()
        elif not launch.base_key:
            for notice in filter(None, _notices_at_start(launch)):
                record(launch.job.pk, "notice", notice)
    if launch.state == LaunchState.ENDED:
        raise Gone("This launch has ended.")
    if launch.nonce != nonce:
        raise Refusal("The worker has lost its record of this launch, so how it ended is unknown.")


def _notices_at_start(launch: Launch) -> Iterator[str]:
    job = launch.job
    yield job.handler.on_claim(launch)
    if job.handler.keeps_workdir and not (launch.node.facts.get("keeps_workdir") or job.parsed.workdir):
        yield (
            f"{launch.node} has an older worker, which keeps only the files in $GPUFLEET_OUTPUT_DIR, and "
            "deletes the job's own folder. An admin can upgrade it."
        )
    if launch.rank == 0 and launch.attempt.number > 1:
        yield from resuming.notices(launch)
    if launch.rank == 0 and job.parsed.parents:
        yield from inherited.notices(job)
        succeeded = Q(attempts__job__in=job.parsed.after, attempts__state=JobState.SUCCEEDED)
        parents = Launch.objects.filter(succeeded | Q(attempts__job__in=job.parsed.after_any))
        for lacking, why in (
            (parents.filter(kept__files__gt=0), "left some files on its node"),
            (parents.filter(files_deleted=True), "has had its files deleted"),
        ):
            for pk in sorted(set(lacking.values_list("attempts__job", flat=True))):
                yield f"Job {pk} {why}, so they are not among this job's inputs."


def stop(job_id: int, reason: Reason, detail: str) -> None:
    """Ask a job's running attempt to stop, with its grace."""
    with exclusive():
        running = Launch.objects.live().filter(attempts__job=job_id, attempts__state=RUNNING, stop_reason="")
        if launches := list(running):
            record(job_id, "stopping", f"Stopping. {detail}")
        for launch in launches:
            _stop_launch(launch, reason, detail)


def drain(launch: Launch, detail: str, reason: Reason = Reason.DRAINED) -> None:
    """Stop a launch that must leave its node: alone if its elastic job can spare it, or else with its job."""
    with exclusive():
        staying = launch.attempt.launches.holding().filter(stop_reason="").exclude(pk=launch.pk).count()
        if launch.is_dispensable and staying >= (launch.job.parsed.min_nodes or 0):
            _stop_launch(launch, reason, detail)
        else:
            stop(launch.job.pk, reason, detail)


def preempt(job_id: int, detail: str) -> None:
    """Stop a job, and all that share its base launch, whose room is free only once they have gone."""
    with exclusive():
        base_launches = Launch.objects.holding().filter(attempts__job=job_id).values("base_launch")
        sharers = Attempt.objects.filter(launches__base_launch__in=base_launches, state=RUNNING)
        for victim in {job_id, *sharers.values_list("job", flat=True)}:
            stop(victim, Reason.PREEMPTED, detail)


def evict(job_id: int, detail: str, node: str) -> None:
    """Preempt a job for a booking, or for the owner of `node`, which an elastic job may leave alone."""
    with exclusive():
        there = Launch.objects.holding().filter(
            attempts__job=job_id, attempts__state=RUNNING, node__name=node
        )
        if spare := next((launch for launch in there if launch.is_dispensable), None):
            drain(spare, detail, Reason.PREEMPTED)
        else:
            preempt(job_id, detail)


def _stop_launch(launch: Launch, reason: Reason, detail: str) -> None:
    if _set_stop_reason(launch, reason, detail):
        invalidation.touch(launch.node_id)
        if not unassign(launch, reason, detail):
            publisher.send(wire.STOP_TASK, launch)


def _set_stop_reason(launch: Launch, reason: Reason, detail: str) -> bool:
    unstopped = Launch.objects.live().filter(pk=launch.pk, stop_reason="")
    return bool(unstopped.update(stop_reason=reason, stop_detail=detail))


def unassign(launch: Launch, reason: Reason, detail: str) -> bool:
    """End a launch that no worker has claimed. It has not run, and now it never can."""
    with exclusive():
        launch.refresh_from_db()
        if launch.state != LaunchState.PENDING:
            return False
        exited(launch, wire.Ending(reason=reason, detail=detail))
        ended(launch)
    return True


def started(launch: Launch, age_s: float) -> None:
    """Record that the launch's program started `age_s` ago."""
    with exclusive():
        if not _advance(launch, LaunchState.RUNNING):
            return
        attempt = launch.attempt
        at = max(attempt.placed_at, timezone.now() - timedelta(seconds=age_s))
        unstarted = {"pk": launch.attempt_ids, "state": RUNNING, "started_at": None}
        if sql.update(Attempt, unstarted, started_at=at):
            sql.update(Job, {"pk": attempt.job_id, "started_at": None}, started_at=at)
            _touch_nodes_of(attempt)
            record(attempt.job_id, "started", f"Attempt {attempt.number} started on {launch.node}.")


def exited(launch: Launch, ending: wire.Ending) -> None:
    """Record that the launch's processes are gone, and free its cards. Its files may be on their way."""
    with exclusive():
        fields = {"reason": ending.reason, "exit_code": ending.exit_code, "exited_at": timezone.now()}
        if not _advance(launch, LaunchState.EXITED, stuck="", **fields):
            return
        reservations.release(launch)
        if launch.base_launch:
            gpu_accounting.split_base_reservation(launch.base_launch)
        invalidation.touch(launch.node_id, plan=True)
        _stop_linked_launches(launch, ending)
        if launch.abandoned:
            return
        if ending.duration_s is not None and launch.rank == 0:
            sql.update(Attempt, {"pk": launch.attempt_ids, "state": RUNNING}, duration_s=ending.duration_s)
        if ending.reason != Reason.COMPLETED:
            # A job that fails while it is being stopped has been stopped.
            reason = Reason(launch.stop_reason or ending.reason)
            _record_failure(launch, reason, launch.stop_detail or ending.detail, ending.exit_code)
        elif launch.rank == 0 and not launch.base_key and launch.job.parsed.min_nodes:
            for spare in launch.attempt.launches.holding().filter(rank__gte=launch.attempt.request["nodes"]):
                _stop_launch(spare, Reason.COMPLETED, "")


def _stop_linked_launches(launch: Launch, ending: wire.Ending) -> None:
    """Stop a base launch after its last attached launch, and attached launches after their base."""
    if launch.base_launch and not launch.base_launch.attached_launches.holding().exists():
        _stop_launch(launch.base_launch, Reason.COMPLETED, "")
    for attached in launch.attached_launches.holding() if launch.base_key else ():
        reason = Reason.SUPERVISOR_LOST if ending.reason == Reason.COMPLETED else ending.reason
        _stop_launch(attached, reason, ending.detail)


def ended(launch: Launch) -> None:
    """Record that the server has all that the launch produced, and conclude its attempt if it is the last."""
    with exclusive():
        if _advance(launch, LaunchState.ENDED):
            if launch.abandoned and launch.is_dispensable:
                _name_crash(launch)
            _conclude_attempts(launch)


def _name_crash(launch: Launch) -> None:
    """Say why a part that its peers gave up was gone, if its log or its exit code shows a crash."""
    tail = log_files.tail(launch.pk, "log", logtext.TAIL_BYTES)
    cause = logtext.last_exception(tail)
    if cause or launch.reason not in (Reason.COMPLETED, launch.stop_reason):
        said = f"crashed: {cause}" if cause else f"ended with code {launch.exit_code}."
        where = f"`gpufleet logs {launch.job.pk} --attempt {launch.attempt.number} --rank {launch.rank}`"
        record(launch.job.pk, "notice", f"Its part on {launch.node} {said} Its log: {where}")


def fail_results(launch: Launch, reason: Reason, detail: str) -> None:
    """Fail a launch that exited 0, but whose results are no good."""
    with exclusive():
        _record_failure(launch, reason, detail, launch.exit_code)


def abandon(launch: Launch, detail: str) -> None:
    """Stop waiting for a silent node. The launch keeps its cards until the node says that it is gone."""
    with exclusive():
        if unassign(launch, Reason.HANDED_BACK, detail):
            return
        if Launch.objects.live().filter(pk=launch.pk, abandoned=False).update(abandoned=True):
            _set_stop_reason(launch, Reason.NODE_LOST, detail)
            invalidation.touch(launch.node_id)
            _record_failure(launch, Reason.NODE_LOST, detail, None)
            _conclude_attempts(launch)


def end_on_retired_node(launch: Launch) -> None:
    """End a launch whose node will never report again."""
    with exclusive():
        abandon(launch, f"{launch.node} was retired.")
        launch.refresh_from_db()
        exited(launch, wire.Ending(reason=Reason.NODE_LOST))
        ended(launch)


def _advance(launch: Launch, state: LaunchState, **fields: Any) -> bool:
    """Move the launch on to `state`. Return False if it is there or beyond already."""
    earlier = list(LaunchState)[: state.order]
    if not sql.update(Launch, {"pk": launch.pk, "state": earlier}, state=state, **fields):
        return False
    invalidation.touch(launch.node_id)
    for name, value in {"state": state, **fields}.items():
        setattr(launch, name, value)
    return True


def _record_failure(launch: Launch, reason: Reason, detail: str, exit_code: int | None) -> None:
    """Keep the first cause, and stop the rest of the gang."""
    if launch.is_dispensable:
        if launch.stop_reason in ("", Reason.NODE_LOST, Reason.DRAINED, Reason.PREEMPTED):
            record(launch.job.pk, "notice", f"It lost its part on {launch.node}. {detail}")
        return
    for attempt in launch.attempts.filter(state=RUNNING, reason=""):
        peers = list(attempt.launches.exclude(pk=launch.pk))
        named = f"On {launch.node}: {detail}" if peers and not launch.stop_reason else detail
        Attempt.objects.filter(pk=attempt.pk).update(reason=reason, detail=named, exit_code=exit_code)
        for peer in peers:
            _stop_launch(peer, Reason.PEER_FAILED, f"Its part on {launch.node} ended.")


def _conclude_attempts(launch: Launch) -> None:
    """Conclude each of the launch's attempts that waits for no other launch."""
    for attempt in sql.select(Attempt, "job", "job__owner", pk=launch.attempt_ids, state=RUNNING):
        if attempt.request["nodes"] == 1 or not attempt.launches.live().filter(abandoned=False).exists():
            conclude(attempt)
            _touch_nodes_of(attempt)


def _touch_nodes_of(attempt: Attempt) -> None:
    """Invalidate all of a gang's nodes, as each shows the whole attempt."""
    if attempt.request["nodes"] > 1:
        invalidation.touch(*attempt.launches.holding().values_list("node", flat=True))
