import csv
from datetime import UTC, datetime, timedelta

import pytest
from django.db.models import F
from django.utils import timezone
from prometheus_client.parser import text_string_to_metric_families

from fleet.accounts.models import User
from fleet.inventory.models import Node
from fleet.jobs.models import Attempt, Job
from tests.fleet.standins import card, plan
from tests.fleet.test_sharing import ANSWER, job_file, succeed


def rows(api, by="user", **filters):
    return {
        row["name"]: row for row in api.get("/usage", by=by, since="2020-01-01", **filters).json()["rows"]
    }


def test_hours_allocated_and_used_and_waits_add_up_by_user_and_project(api, host, person):
    node, ann = (
        host(cards=[card(0, 24576, utilization_pct=50), card(1, 24576, utilization_pct=50)]),
        person("ann"),
    )
    share = api.submit(resources={"vram": "6GiB"}, project="vision")
    whole = ann.post("/jobs", {"command": "true", "resources": {"gpus": 1}, "project": "vision"}).json()["id"]
    Job.objects.filter(pk=whole).update(queued_at=timezone.now() - timedelta(minutes=10))
    plan()
    node.start()
    Node.objects.update(last_seen_at=timezone.now() - timedelta(seconds=5))
    node.sync()
    Attempt.objects.update(placed_at=timezone.now() - timedelta(hours=4))
    node.end(whole)
    by_user = rows(api)
    assert [by_user[name]["allocated_gpu_hours"] for name in ("ann", "root")] == pytest.approx(
        [4, 1], abs=0.02
    )
    assert by_user["ann"]["used_gpu_hours"] == pytest.approx(2, abs=0.02)
    assert by_user["ann"]["mean_wait_s"] == pytest.approx(600, abs=30)
    node.end(share)
    assert rows(api, "project")["vision"]["allocated_gpu_hours"] == pytest.approx(5, abs=0.04)
    assert list(rows(api, user="ann")) == ["ann"]
    assert "5.0" in api.page("/reports")


def test_a_run_is_dealt_out_over_its_days_and_pretend_cards_stay_apart(api, host):
    node = host(cards=[card(simulated=True)])
    job = api.submit(resources={"gpus": 1})
    node.start()
    today = datetime.combine(timezone.now().date(), datetime.min.time(), UTC)
    Attempt.objects.update(placed_at=today - timedelta(hours=30))
    node.end(job)
    days = list(rows(api, "day").values())
    assert [row["allocated_gpu_hours"] for row in days[:2]] == [6, 24]
    assert [row["jobs"] for row in days] == [1, 0, 0]
    assert {(row["simulated"], row["used_gpu_hours"]) for row in days} == {(True, None)}


@pytest.mark.parametrize("name", ["=1+1", "+cmd", "-2", "@SUM(A1)", "\t=1"])
def test_a_formula_stays_text_in_the_csv(api, host, name):
    host()
    api.submit()
    User.objects.update(username=name)
    [_, row] = csv.reader(api.get("/usage.csv").content.decode().splitlines())
    assert row[0] == f"'{name}"


def test_prometheus_can_parse_the_metrics_and_unknowns_are_left_out(api, host):
    host(cards=[card(name='odd "name"\n', used_mb=1024)])
    api.submit(resources={"vram": "2GiB"})
    families = text_string_to_metric_families(api.client.get("/metrics").content.decode())
    found = {(one.name, one.labels.get("state")): one.value for family in families for one in family.samples}
    assert found["gpufleet_jobs", "running"] == found["gpufleet_node_state", "online"] == 1
    assert found["gpufleet_gpu_memory_used_bytes", None] == 2**30
    assert ("gpufleet_gpu_temperature_celsius", None) not in found


def test_adapters_split_their_card_only_while_they_share_it(api, host):
    node = host(cards=[card()])
    first = api.submit(None, **job_file(resources={"gpus": 1}))
    node.answer(**ANSWER)
    node.start()
    Attempt.objects.update(
        **dict.fromkeys(("placed_at", "cards_since"), timezone.now() - timedelta(hours=10))
    )
    late = api.submit(None, **job_file(resources={"gpus": 1}))
    node.start()
    assert api.job(late)["attempts"][0]["shared_with"] == [first]
    Attempt.objects.update(
        placed_at=F("placed_at") - timedelta(hours=2), cards_since=F("cards_since") - timedelta(hours=2)
    )
    for job in (late, first):
        assert rows(api)["root"]["allocated_gpu_hours"] == pytest.approx(12, abs=0.05)
        succeed(node, job)
    assert rows(api)["root"]["allocated_gpu_hours"] == pytest.approx(12, abs=0.05)
