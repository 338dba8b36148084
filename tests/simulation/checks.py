"""The promises, checked against what really happened on the pretend hosts."""

from collections import Counter

from fleet.cluster import node_cache
from fleet.core import blobs
from fleet.inventory.models import Gpu
from fleet.jobs.models import Artifact, Job, Launch, Reservation
from fleet.jobs.models.launches import HOLDING, LIVE
from fleet.jobs.storage import log_files
from fleet.serializers.node_serializer import show_node
from tests.simulation import files

# The only ways in which a job may fail that did not fail by itself, and what must have befallen its fleet.
_EXCUSED = {
    "node_lost": {"power cut", "declared dead", "disk full"},
    "supervisor_lost": {"supervisor killed", "power cut", "disk full"},
    "node_fault": {"supervisor killed", "power cut", "disk full"},
    "drained": {"drained"},
}


def may_start(new, lives):
    order = new.order
    was_overruled = "declared dead" in new.host.weather.mishaps
    assert all(life.launch != new.launch for life in lives), f"launch {new.launch} started twice"
    for life in lives:
        if life.order.job_id != order.job_id or life.order.attempt == order.attempt:
            continue
        if not (order.spec.get("retries") or order.spec.get("preemptible")):
            assert Job.objects.get(pk=order.job_id).revived, f"job {order.job_id} ran twice"
            new.host.weather.count("job without retries run again after a quarantine")
        assert life.over or "frozen" in life.excuses or was_overruled, (
            f"two attempts of job {order.job_id} run at once"
        )
    for share in order.cards:
        beside = [one for life in new.host.running() for one in life.order.cards if one.uuid == share.uuid]
        assert not beside or not any(one.whole for one in (share, *beside)), f"{share.uuid} is double-booked"
        assert sum(one.vram_mb for one in (share, *beside)) <= 24000, f"{share.uuid} is overbooked"


def books_agree():
    held = Counter()
    for gpu, ppm in Reservation.objects.filter(launch__state__in=HOLDING).values_list("gpu", "ppm"):
        held[gpu] += ppm
    assert Counter(dict(Gpu.objects.values_list("pk", "booked_ppm"))) == held, "the ledger is out"


def cache_agrees():
    """What the server has kept of the nodes, against a fresh read."""

    def seen():
        return [
            (
                show_node(view),
                [(one.pk, one.state, one.stop_reason, one.attempt.state) for one in view.launches],
            )
            for view in node_cache.load_fleet()
        ]

    kept = seen()
    node_cache.forget()
    assert kept == seen(), "a kept view of a node is stale"


def is_quiet(hosts):
    return not (
        any(host.supervisors or any((host.home / "launches").glob("*")) for host in hosts)
        or Job.objects.filter(ended_at=None).exists()
        or Launch.objects.filter(state__in=LIVE).exists()
    )


def all_is_accounted_for(acknowledged, lives, mishaps):
    jobs = list(Job.objects.prefetch_related("attempts__launches"))
    assert sorted(job.pk for job in jobs) == sorted(acknowledged), "a job was lost, or stored twice"
    assert not Gpu.objects.exclude(booked_ppm=0).exists(), "a card was never released"
    for life in lives:
        assert log_files.tail(life.launch, "log", 10**6) == life.output, (
            f"the log of {life.launch} is not whole"
        )
    for life in lives:
        files.check_results(life)
    by_launch = {life.launch: life for life in lives}
    for job in jobs:
        attempts = list(job.attempts.all())
        accepted = [attempt for attempt in attempts if attempt.state == "succeeded"]
        assert accepted == (attempts[-1:] if job.state == "succeeded" else []), f"job {job.pk}: {accepted}"
        for launch in accepted[0].launches.all() if accepted else ():
            assert by_launch[launch.pk].exit_code == 0, f"job {job.pk} did not really succeed"
            result = blobs.blob_path(Artifact.objects.get(launch=launch, area="output").sha256).read_text()
            assert result == str(launch.pk), f"job {job.pk} has another attempt's result"
        charged = [one for one in attempts if one.started_at and one.reason not in ("preempted", "drained")]
        assert len(charged) <= 1 + job.parsed.retries + job.revived, f"job {job.pk} ran too often"
        if job.state == "failed" and job.reason == "exit_code":
            assert job.exit_code == int(job.spec["command"][2]) > 0, f"job {job.pk} has a wrong exit code"
        elif job.state == "failed":
            assert _EXCUSED.get(job.reason, set()) & mishaps, (
                f"job {job.pk} failed: {job.reason}: {job.detail}"
            )
        elif job.state == "cancelled":
            assert "cancelled" in mishaps or job.reason == "parent_failed", f"nobody cancelled job {job.pk}"
