"""One sync: take in what a worker says, and answer with all that it should be running."""

from dataclasses import dataclass

from django.conf import settings

from fleet import news
from fleet.adapters import registry
from fleet.inventory import discovery, enrolment
from fleet.inventory.models import Node
from fleet.jobs import digests, elastic, estimates, lifecycle, metering, progress, streams, sweeps
from fleet.jobs.models import Attempt, Launch
from fleet.locking import exclusive
from gpufleet import wire
from gpufleet.states import JobState, LaunchState, Reason


@dataclass(frozen=True)
class _Arrival:
    """A report whose bytes are on disk."""

    report: wire.LaunchReport
    log_grew: bool
    metrics_grew: bool
    complete: bool
    flaw: str


def handle(node: Node, machine: str, message: wire.Sync) -> wire.SyncReply:
    enrolment.check_protocol(message.protocol)
    enrolment.check_machine(node, machine, may_take_over=True)
    # Reports on launches that aren't this node's, or that have ended, change nothing.
    known = node.launches.live().in_bulk([report.id for report in message.launches])
    arrivals = {
        report.id: _store(known[report.id], report) for report in message.launches if report.id in known
    }
    with exclusive():
        digest = node.credential_digest
        node.refresh_from_db()
        if node.credential_digest == digest:
            metering.record(node, message.reading)
            discovery.record(node, machine, message.facts, message.reading)
        launches = list(node.launches.live().prefetch_related("attempts"))
        for launch in launches:
            if launch.pk in arrivals:
                _apply(launch, arrivals[launch.pk])
        estimates.take_answers(node, message.answers)
    rivals = sweeps.rivals_on(node) if any(launch.carrier_id for launch in launches) else {}
    return wire.SyncReply(
        interval_s=settings.SYNC_INTERVAL_S,
        queue=wire.queue_name(node.pk),
        broker_url=settings.REDIS_URL or None,
        launches=[
            wire.Wanted(
                id=launch.pk,
                stop=Reason(launch.stop_reason) if launch.stop_reason else None,
                log_offset=streams.size_of(launch.pk, "log"),
                metrics_offset=streams.size_of(launch.pk, "metrics"),
                setup_offset=streams.size_of(launch.pk, "setup"),
                rivals=rivals.get(launch.pk, {}),
            )
            for launch in launches
            if launch.state != LaunchState.ENDED
        ],
        inquiries=estimates.inquiries_of(node),
    )


def _store(launch: Launch, report: wire.LaunchReport) -> _Arrival:
    """The slow part, which is done outside the lock."""
    final = report.state == LaunchState.ENDED
    log_grew = streams.append(launch.pk, "log", report.log, final)
    log_grew |= streams.append(launch.pk, "setup", report.setup, final)
    metrics_grew = streams.append(launch.pk, "metrics", report.metrics, final)
    complete = (
        final
        and streams.size_of(launch.pk, "log") >= report.log.size
        and streams.size_of(launch.pk, "metrics") >= report.metrics.size
        and streams.size_of(launch.pk, "setup") >= report.setup.size
    )
    succeeded = complete and report.ending and report.ending.reason == Reason.COMPLETED
    flaw = registry.flaw_in(launch) if succeeded and _makes_an_adapter(launch) else ""
    return _Arrival(report, log_grew, metrics_grew, complete, flaw)


def _makes_an_adapter(launch: Launch) -> bool:
    return not launch.base_key and launch.rank == 0 and launch.job.parsed.kind == "adapter"


def _apply(launch: Launch, arrival: _Arrival) -> None:
    report = arrival.report
    if launch.state == LaunchState.PENDING:
        if report.ending:
            lifecycle.take_back(launch, Reason.NODE_FAULT, report.ending.detail)
        return
    if report.age_s is not None and launch.state == LaunchState.PREPARING:
        lifecycle.started(launch, report.age_s)
    served = Attempt.objects.filter(launches__carrier=launch) if launch.base_key else launch.attempts.all()
    attempts = (
        [] if launch.abandoned else [attempt for attempt in served if attempt.state == JobState.RUNNING]
    )
    for attempt in attempts:
        _measure(attempt, launch, arrival)
    _take_notices(launch, attempts, report)
    if report.ending:
        lifecycle.exited(launch, report.ending)
    if report.ending and arrival.complete:
        if arrival.flaw:
            lifecycle.fail_results(launch, Reason.BAD_ADAPTER, arrival.flaw)
        lifecycle.ended(launch)


def _measure(attempt: Attempt, launch: Launch, arrival: _Arrival) -> None:
    report = arrival.report
    fields: dict[str, object] = {
        name: peak
        for name in ("peak_ram_mb", "peak_vram_mb")
        # A rider's memory is its carrier's.
        if not launch.carrier_id and (peak := getattr(report, name)) and peak > (getattr(attempt, name) or 0)
    }
    if launch.rank == 0 and not launch.base_key:
        if arrival.metrics_grew or arrival.complete:
            fields["metrics"] = digests.update(attempt.metrics, launch.pk, arrival.complete)
        latest = progress.update(attempt.progress, launch.pk, arrival.log_grew, arrival.metrics_grew)
        if latest != attempt.progress:
            fields["progress"] = latest
        if latest.get("per_s") and not attempt.progress.get("per_s"):
            news.changed(plan=True)  # Its ETA needn't wait for the forecaster's next round.
    if fields:
        Attempt.objects.filter(pk=attempt.pk, state=JobState.RUNNING).update(**fields)
    if "metrics" in fields and attempt.job.parsed.min_nodes:
        elastic.give_up_lost_nodes(Attempt.objects.get(pk=attempt.pk))
    if fields or arrival.log_grew or arrival.metrics_grew:
        news.changed(f"job.{attempt.job_id}", *(["jobs"] if "progress" in fields else []))


def _take_notices(launch: Launch, attempts: list[Attempt], report: wire.LaunchReport) -> None:
    texts = {notice.key: notice.text for notice in report.notices if notice.key not in launch.notices}
    if report.stuck and not launch.stuck:
        texts["stuck"] = f"Its cards on {launch.node} are quarantined: {report.stuck}."
        launch.node.note(f"Job {launch.job.pk} won't end, so its cards are quarantined: {report.stuck}.")
    for attempt in attempts:
        for text in texts.values():
            lifecycle.record(attempt.job_id, "notice", text)
    if texts or (report.stuck, report.ram_mb) != (launch.stuck, launch.ram_used_mb):
        Launch.objects.filter(pk=launch.pk).update(
            notices=[*launch.notices, *texts], stuck=report.stuck, ram_used_mb=report.ram_mb
        )
