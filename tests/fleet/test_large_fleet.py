"""What a large fleet does less often, and what it still does at once."""

import gc
import itertools
import weakref
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.cluster import intervals, node_cache
from fleet.jobs.models import Attempt
from fleet.planning import dry_run
from gpufleet import wire
from tests.fleet.standins import card


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(intervals, "least_gap_s", lambda: 5)
    monkeypatch.setattr(intervals, "enrolled_nodes", lambda: 500)


def test_one_reading_in_six_stands_for_all_in_a_jobs_figures(large, api, host, monkeypatch):
    node, job = host(cards=[card(utilization_pct=50)]), api.submit(resources={"gpus": 1})
    node.start()
    began, seen = timezone.now(), [Attempt.objects.get().read_s]
    for step in range(1, 61):
        monkeypatch.setattr(timezone, "now", lambda step=step: began + timedelta(seconds=5 * step))
        node.report(job)
        seen.append(Attempt.objects.get().read_s)
    assert sorted(b - a for a, b in itertools.pairwise(seen)) == [0] * 50 + [30] * 10
    node.end(job, metrics=b'{"step": 9, "total_steps": 9, "loss": 2}\n')
    assert api.job(job)["metrics"]["loss"] == 2


def test_a_list_lags_in_its_numbers_but_not_in_what_decides_a_placement(large, api, host):
    node = host(cards=[card(temperature_c=40)])

    def listed():
        return api.get("/nodes").json()["items"][0]["gpus"][0]

    listed()
    node.cards = [card(temperature_c=41)]
    node.sync()
    assert (listed()["temperature_c"], api.node("birch")["gpus"][0]["temperature_c"]) == (40, 41)
    node.cards = [card(used_mb=20000)]
    node.sync()
    assert listed()["vram_foreign_mb"] == 20000


def test_a_job_for_hardware_that_has_just_joined_is_not_refused(large, api, host):
    host("ash")
    api.submit()
    host("birch", cards=[card()])
    assert api.job(api.submit(resources={"gpus": 1}))["state"] == "running"


def test_a_worker_one_protocol_behind_is_served_and_gets_no_redis_login(host, settings):
    node, settings.NODE_REDIS_URL = host(), "redis://fleet.example.org"

    def sync(protocol):
        return node.call(
            "/sync", {"protocol": protocol, "reading": {"cpus": 8, "cards": []}, "launches": []}
        ).json()

    assert sync(wire.PROTOCOL)["broker_url"].endswith("@fleet.example.org")
    assert sync(wire.PROTOCOL - 1)["broker_url"] is None
    assert "on the worker" in sync(wire.PROTOCOL - 2)["detail"]
    assert "on the server" in sync(wire.PROTOCOL + 1)["detail"]


def test_in_a_long_queue_a_preview_goes_by_the_job_that_it_would_follow(api, host, monkeypatch):
    node, job = host(cards=[card()]), {"resources": {"gpus": 1}, "time_limit": "1h"}
    last = [api.submit(**job) for _ in range(3)][-1]
    node.start()
    monkeypatch.setattr(dry_run, "LONG_QUEUE", 2)
    waiting, free = (api.post("/jobs/preview", {"command": "true", **more}).json() for more in (job, {}))
    assert (
        waiting["eta"]["start_p50_s"] == pytest.approx(7200, abs=60)
        and f"job {last}" in waiting["eta"]["basis"]
    )
    assert (free["eta"]["start_p50_s"], free["placement"]["nodes"]) == (0, ["birch"])


def test_a_process_lets_go_of_the_nodes_that_it_no_longer_reads(host, monkeypatch):
    host("birch"), host("cedar")
    birch, cedar = (weakref.ref(view) for view in node_cache.load_fleet())
    monkeypatch.setattr(node_cache, "DROP_UNUSED_AFTER_S", 0)
    node_cache.load_fleet(name="cedar")
    gc.collect()
    assert birch() is None and cedar() is not None
