"""One sync: take in what a worker says, and answer with all that it should be running.

Most change no state. Those are routine, and wait for nothing. The rest take the lock.
"""

import logging
from uuid import UUID

from django.db import InterfaceError, OperationalError

from fleet import lifecycle
from fleet.adapters import memory_estimates
from fleet.cluster import intervals
from fleet.core import locking, sql
from fleet.inventory import datasets, discovery, enrolment, invalidation, upgrades
from fleet.inventory.models import Node
from fleet.jobs.models import Attempt, Launch
from fleet.jobs.models.launches import LIVE, with_jobs
from fleet.jobs.storage import log_files
from fleet.lifecycle import deliveries
from fleet.messaging import redis_acl
from fleet.serializers import sweep_serializer
from fleet.workers import ingest_logs, ingest_metrics
from fleet.workers.ingest_logs import Ingested
from gpufleet import wire
from gpufleet.states import JobState, LaunchState, Reason

log = logging.getLogger(__name__)


def handle(node: Node, machine: str, message: wire.Sync) -> wire.SyncReply:
    enrolment.check_protocol(message.protocol)
    enrolment.check_machine(node, machine, may_take_over=True)
    # Reports on launches that aren't this node's, or that have ended, change nothing.
    launches = _live_on(node)
    reports = {report.id: report for report in message.launches}
    told = {one.pk: ingest_logs.store(one, reports[one.pk]) for one in launches if one.pk in reports}
    try:
        if not _take_as_routine(node, machine, message, launches, told):
            launches = _take_under_lock(node, machine, message, told)
    except (OperationalError, InterfaceError):
        raise
    except Exception:
        launches = _take_one_by_one(node, machine, message, told)
    shares_a_base = any(launch.base_launch_id for launch in launches)
    peer_losses = sweep_serializer.peer_losses_on(node) if shares_a_base else {}
    return wire.SyncReply(
        interval_s=intervals.interval_s(),
        least_gap_s=intervals.least_gap_s(),
        queue=wire.queue_name(node.pk),
        # An older worker would need keys that a node's login can't reach. It polls the server instead.
        broker_url=redis_acl.url_for(node) if message.protocol >= wire.OWN_LOGIN_SINCE else None,
        launches=[
            _wanted(launch, told.get(launch.pk), peer_losses.get(launch.pk, {}))
            for launch in launches
            if launch.state != LaunchState.ENDED
        ],
        estimate_requests=memory_estimates.estimate_requests_of(node),
        takes_manifests=True,
        upgrade=upgrades.advance(node),
        fetches=node.fetches,
        data_paths=datasets.paths_to_check(node),
    )


@invalidation.once_per_revision
def _live_on(node: Node) -> list[Launch]:
    launches = with_jobs(node=node.pk, state=LIVE)
    for launch in launches:
        launch.node = node
    return launches


def _wanted(launch: Launch, told: Ingested | None, peer_losses: dict[str, dict[str, float]]) -> wire.Wanted:
    sizes = told.sizes if told else {name: log_files.size_of(launch.pk, name) for name in log_files.STREAMS}
    return wire.Wanted(
        id=launch.pk,
        stop=Reason(launch.stop_reason) if launch.stop_reason else None,
        log_offset=sizes["log"],
        metrics_offset=sizes["metrics"],
        setup_offset=sizes["setup"],
        peer_losses=peer_losses,
        time_limit_s=None if launch.base_key else launch.job.parsed.time_limit or 0,
    )


def _take_as_routine(
    node: Node, machine: str, message: wire.Sync, launches: list[Launch], told: dict[UUID, Ingested]
) -> bool:
    """Store a sync that changes no state, without the lock. Return False if it does need the lock."""
    if (
        message.answers
        or any(_changes_state(launch, told[launch.pk]) for launch in launches if launch.pk in told)
        or not discovery.is_routine(node, machine, message.facts, message.reading)
    ):
        return False
    found = ingest_metrics.take(node, message.reading, launches, told)
    if found.lose_nodes:
        return False
    try:
        with locking.unlocked_transaction() if found.attempts or found.launches else locking.for_one_row():
            if is_same := discovery.record_routine(node, message.reading):
                found.store()
    except locking.InUse:
        return False
    return is_same


def _changes_state(launch: Launch, ingested: Ingested) -> bool:
    report = ingested.report
    return bool(
        report.ending
        or (report.age_s is not None and launch.state == LaunchState.PREPARING)
        or report.stuck != launch.stuck
        or any(notice.key not in launch.notices for notice in report.notices)
    )


def _take_under_lock(
    node: Node, machine: str, message: wire.Sync, told: dict[UUID, Ingested]
) -> list[Launch]:
    with locking.exclusive():
        [fresh] = sql.select(Node, pk=node.pk)
        launches = _live_on(fresh)
        found = ingest_metrics.take(fresh, message.reading, launches, told)
        if fresh.credential_digest == node.credential_digest:
            discovery.record(fresh, machine, message.facts, message.reading)
        found.store()
        for launch in [one for one in launches if one.pk in told and _changes_state(one, told[one.pk])]:
            _apply(launch, told[launch.pk])
        memory_estimates.take_answers(fresh, message.answers)
    return launches


def _take_one_by_one(
    node: Node, machine: str, message: wire.Sync, told: dict[UUID, Ingested]
) -> list[Launch]:
    """Take each report in its own transaction, so that one that raises harms only its own launch."""
    bare = message.model_copy(update={"answers": {}})
    for pk, ingested in told.items():
        try:
            _take_under_lock(node, machine, bare, {pk: ingested})
        except (OperationalError, InterfaceError):
            raise
        except Exception as error:
            if ingested.report.state == LaunchState.ENDED:
                log.exception("The end of launch %s could not be recorded, so it fails.", pk)
                _fail(pk, ingest_logs.SERVER_FAULT.format(type(error).__name__))
    return _take_under_lock(node, machine, message, {})


def _fail(launch_id: UUID, detail: str) -> None:
    try:
        with locking.exclusive():
            [launch] = with_jobs("node", pk=launch_id)
            lifecycle.fail_results(launch, Reason.NODE_FAULT, detail)
            lifecycle.exited(launch, wire.Ending(reason=Reason.NODE_FAULT, detail=detail))
            lifecycle.ended(launch)
    except Exception:
        log.exception("Launch %s could not be ended.", launch_id)


def _apply(launch: Launch, ingested: Ingested) -> None:
    report = ingested.report
    if launch.state == LaunchState.PENDING:
        if report.ending:
            lifecycle.unassign(launch, Reason.NODE_FAULT, report.ending.detail)
        return
    if report.age_s is not None and launch.state == LaunchState.PREPARING:
        lifecycle.started(launch, report.age_s)
    _take_notices(launch, report)
    if not report.ending:
        return
    lifecycle.exited(launch, report.ending)
    flaw = ingested.flaw
    if launch.reason == Reason.COMPLETED != report.ending.reason:
        # It exited 0, but its worker then lost its folder, and with it the files that were not sent yet.
        flaw = report.ending.reason, report.ending.detail
    if ingested.lacks_room:
        if deliveries.wait_for_room(launch, "The server's disk has no room for its log."):
            return
        lifecycle.record(
            launch.job.pk, "notice", "The end of its log is lost: the server had no room for it."
        )
    elif not ingested.complete:
        return
    if flaw and not launch.abandoned:
        lifecycle.fail_results(launch, *flaw)
    if report.kept:
        deliveries.note_kept(launch, report.kept)
    lifecycle.ended(launch)


def _take_notices(launch: Launch, report: wire.LaunchReport) -> None:
    texts = {notice.key: notice.text for notice in report.notices if notice.key not in launch.notices}
    if not texts and report.stuck == launch.stuck:
        return
    if report.stuck and not launch.stuck:
        texts["stuck"] = f"Its cards on {launch.node} are quarantined: {report.stuck}."
        launch.node.note(f"Job {launch.job.pk} won't end, so its cards are quarantined: {report.stuck}.")
    served = Attempt.objects.filter(**{"launches__base_launch" if launch.base_key else "launches": launch})
    for attempt in () if launch.abandoned else served.filter(state=JobState.RUNNING):
        for key, text in texts.items():
            lifecycle.record(
                attempt.job_id, "warning" if key.startswith(wire.WARNING_NOTICE) else "notice", text
            )
    Launch.objects.filter(pk=launch.pk).update(notices=[*launch.notices, *texts], stuck=report.stuck)
    invalidation.touch(launch.node_id)
