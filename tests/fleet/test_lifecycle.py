import time
from datetime import timedelta

import pytest
from django.db import IntegrityError, transaction
from django.db.models import F
from django.utils import timezone

from fleet.inventory.models import Gpu
from fleet.lifecycle.timeouts import TimeoutWatch
from tests.fleet.standins import card, plan


def later(seconds, listening=True):
    """Apply the deadlines as they will stand in `seconds`, if nobody reports meanwhile."""
    watch, then, then_s = (
        TimeoutWatch(),
        timezone.now() + timedelta(seconds=seconds),
        time.monotonic() + seconds,
    )
    if listening:
        watch.check()
    for _ in range(2):
        watch.expire(then, then_s) if listening else watch.check()


def test_a_launch_is_given_to_one_worker_folder_only(api, host):
    node, job = host(), api.submit()
    node.start()
    claim = f"/launches/{node.launches[job]}/claim"
    assert node.call(claim, {"nonce": "one folder"}).status_code == 200
    assert node.call(claim, {"nonce": "another folder"}).status_code == 409


def test_repeated_and_reordered_chunks_give_the_exact_log(api, host):
    node, job = host(), api.submit()
    node.start()
    for offset, data in [(0, b"ab"), (0, b"ab"), (4, b"ef"), (1, b"b\xff\r"), (4, b"ef")]:
        node.report(job, log=data, offset=offset)
    assert b"".join(api.get(f"/jobs/{job}/logs")) == b"ab\xff\ref"
    assert b"".join(api.get(f"/jobs/{job}/logs", offset=4)) == b"ef"


def test_a_job_shows_as_ended_only_once_its_log_is_whole(api, host):
    node, job = host(), api.submit()
    node.start()
    node.end(job, log=b"half", size=8)
    assert api.job(job)["state"] == "running"
    node.end(job, log=b"rest", offset=4)
    assert api.job(job)["state"] == "succeeded"


def test_a_cancel_that_arrives_as_the_job_exits_0_leaves_it_succeeded(api, host):
    node, job = host(), api.submit()
    node.start()
    api.post(f"/jobs/{job}/cancel")
    node.end(job)
    assert api.job(job)["state"] == "succeeded"


def test_a_cancelled_job_holds_its_card_until_its_processes_are_gone(api, host):
    node = host(cards=[card()])
    job, waiting = (api.submit(resources={"gpus": 1}, retries=3) for _ in range(2))
    node.start()
    api.post(f"/jobs/{job}/cancel")
    node.report(job, stuck="process 7 did not end on SIGKILL")
    plan()
    assert node.told_to_stop(job) == "cancelled"
    assert (api.job(job)["state"], api.job(waiting)["state"]) == ("running", "queued")
    assert "quarantined: process 7" in api.node("birch")["gpus"][0]["reason"]
    node.end(job, "cancelled", 137)
    assert (api.job(job)["state"], api.job(waiting)["state"]) == ("cancelled", "running")


def test_a_failing_job_is_tried_as_often_as_its_retries_say(api, host):
    node, job = host(), api.submit(retries=2)
    while node.start():
        node.end(job, "exit_code", 3)
    shown = api.job(job)
    assert (shown["state"], shown["exit_code"], len(shown["attempts"])) == ("failed", 3, 3)


def test_a_job_that_is_handed_back_costs_no_retry_and_goes_elsewhere(api, host):
    nodes = [host(), host("cedar")]
    job = api.submit()
    first, second = sorted(nodes, key=lambda node: node.name not in api.job(job)["placement"]["nodes"])
    first.sync()
    [launch] = first.wanted
    first.call(f"/launches/{launch}/claim", {"nonce": "one folder"})
    first.end(job, "handed_back", launch=launch, age_s=None, detail="It needs 8 GiB of RAM.")
    assert second.start() == [job]
    assert any("8 GiB" in text and "no cost in retries" in text for text in api.events(job))


def test_a_silent_node_shows_offline_and_keeps_a_job_without_retries(api, host):
    node, job = host(), api.submit()
    node.start()
    later(30 * 86400)
    assert (api.node("birch")["state"], api.job(job)["state"]) == ("offline", "running")
    node.end(job)
    assert (api.node("birch")["state"], api.job(job)["state"]) == ("online", "succeeded")


def test_a_job_with_retries_moves_after_its_lease_and_the_old_attempt_changes_nothing(api, host, settings):
    old, job = host(cards=[card()]), api.submit(retries=1, resources={"gpus": 1})
    old.start()
    later(settings.LEASE_S - 5)
    assert api.job(job)["state"] == "running"
    later(settings.LEASE_S + 60)
    new = host("cedar", [card()])
    plan()
    assert new.start() == [job]
    assert old.told_to_stop(job) == "node_lost"
    assert api.node("birch")["gpus"][0]["vram_reserved_mb"] > 0
    old.end(job, log=b"old")
    assert api.job(job)["state"] == "running"
    assert api.node("birch")["gpus"][0]["vram_reserved_mb"] == 0
    new.end(job, log=b"new")
    assert [attempt["reason"] for attempt in api.job(job)["attempts"]] == ["node_lost", "completed"]
    assert b"".join(api.get(f"/jobs/{job}/logs")) == b"new"


def test_the_server_never_counts_its_own_downtime_against_a_node(api, host):
    node, job = host(), api.submit(retries=1)
    node.start()
    later(86400, listening=False)
    assert (api.node("birch")["state"], api.job(job)["state"]) == ("online", "running")


def test_declaring_a_node_dead_moves_jobs_with_retries_and_fails_the_rest(api, host):
    node, once, twice = host(), api.submit(), api.submit(retries=1)
    node.start()
    assert api.post("/nodes/birch/declare-dead").status_code == 409
    later(60)
    api.post("/nodes/birch/declare-dead")
    assert (api.job(once)["reason"], api.job(twice)["state"]) == ("node_lost", "queued")


def test_a_drain_stops_what_still_runs_at_its_deadline(api, host):
    node, plain, movable = host(), api.submit(), api.submit(preemptible=True)
    node.start()
    assert (
        api.post("/nodes/birch/drain", {"reason": "new fans", "deadline": "10s"}).json()["state"]
        == "draining"
    )
    later(5)
    assert node.told_to_stop(plain) is None
    later(11)
    for job in (plain, movable):
        assert node.told_to_stop(job) == "drained"
        node.end(job, "drained", 143)
    assert (api.job(plain)["state"], api.job(movable)["state"]) == ("failed", "queued")
    assert "new fans" in api.job(plain)["detail"]
    assert api.node("birch")["state"] == "cordoned"


def test_one_part_of_a_gang_that_cant_start_stops_all_and_is_named(api, host):
    birch, cedar = host(cards=[card()]), host("cedar", [card()])
    job = api.submit(resources={"nodes": 2, "gpus": 1})
    assert birch.start() == cedar.start() == [job]
    cedar.end(job, "setup_failed", 127, detail="No such folder.")
    assert birch.told_to_stop(job) == "peer_failed"
    birch.end(job, "peer_failed", 143)
    shown = api.job(job)
    assert (shown["reason"], shown["exit_code"]) == ("setup_failed", 127)
    assert shown["detail"] == "On cedar: No such folder."
    assert not Gpu.objects.filter(booked_ppm__gt=0)


def test_a_child_waits_for_its_parent_and_is_cancelled_if_that_fails(api, host):
    node, parent = host(), api.submit()
    child = api.submit(after=[parent])
    grandchild = api.submit(after=[child])
    assert node.start() == [parent]
    node.end(parent, "exit_code")
    late = api.submit(after=[parent])
    for job, cause in ((child, parent), (grandchild, child), (late, parent)):
        assert api.job(job)["state"] == "cancelled"
        assert f"job {cause}," in api.job(job)["detail"]


def test_a_child_starts_once_its_parent_succeeds(api, host):
    node, parent = host(), api.submit()
    child = api.submit(after=[parent])
    node.start()
    node.end(parent)
    assert node.start() == [child]


def test_the_database_itself_refuses_to_overbook_a_card(api, host):
    host(cards=[card()])
    api.submit(resources={"gpus": 1})
    with pytest.raises(IntegrityError), transaction.atomic():
        Gpu.objects.update(booked_ppm=F("booked_ppm") + 1)
