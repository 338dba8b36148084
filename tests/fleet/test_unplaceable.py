"""Telling admins of jobs that can run nowhere."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.cluster import unplaceable
from fleet.inventory.models import Node, RefusedRequest
from tests.fleet.standins import card


@pytest.fixture(autouse=True)
def as_in_a_small_fleet(monkeypatch):
    """The fleet's size is counted only now and then, so it may be that of an earlier test."""
    monkeypatch.setattr(unplaceable, "KEPT_FROM_PAUSE_S", float("inf"))


def told(who):
    found = who.get("/alerts").json()["items"]
    return [f"{one['subject']} {one['what']} {one['remedy']}" for one in found if not one["node"]]


def test_a_members_job_on_admins_only_hosts_is_told_with_a_remedy_that_works(api, host, person):
    Node.objects.create(name="absent")
    host("birch", [card()], isolates=False)
    host("cpu-box")
    ann = person("ann")
    first, _ = (ann.submit(resources={"gpus": 1}) for _ in range(2))
    [alert] = told(api)
    assert alert.startswith(f"Job {first} of ann, and 1 more of theirs, can run nowhere")
    assert alert.endswith("gpufleet nodes set birch --trust-everyone")
    assert "can run nowhere" in api.page("/") and told(ann) == []
    api.send("PATCH", "/nodes/birch", {"trust_everyone": True})
    assert told(api) == []


def test_a_job_that_only_waits_its_turn_or_is_paused_is_not_told(api, host, person):
    host(cards=[card()])
    ann = person("ann")
    _, waiting = (ann.submit(resources={"gpus": 1}) for _ in range(2))
    paused = ann.submit(resources={"gpus": 4}, wait_for_hardware=True)
    assert len(told(api)) == 1
    ann.post(f"/jobs/{paused}/pause")
    assert (api.job(waiting)["state"], told(api)) == ("queued", [])


def test_a_job_whose_only_hardware_is_out_of_service_is_told(api, host, person):
    host(cards=[card()])
    api.post("/nodes/birch/cordon", {"gpu": 0, "reason": "fan"})
    person("ann").submit(resources={"gpus": 1})
    assert "birch has a card that is cordoned or faulty" in told(api)[0]
    api.post("/nodes/birch/cordon", {"reason": "dust"})
    assert "birch is cordoned (dust)" in told(api)[0]


def test_a_refused_job_is_told_for_a_day_or_until_it_would_fit(api, host, person):
    host()
    ann, job = person("ann"), {"command": "true", "resources": {"labels": {"room": "lab2"}}}
    refused = [ann.post("/jobs/preview", job), api.post("/jobs", job)]
    refused += [ann.post("/jobs", {"command": "true", "resources": {"node": "brich"}})]
    assert ({one.status_code for one in refused}, told(api)) == ({422}, [])
    assert ann.post("/jobs", job).status_code == 422
    [alert] = told(api)
    assert alert.startswith("ann had a job refused") and "No node is labelled room=lab2" in alert
    api.send("PATCH", "/nodes/birch", {"labels": "room=lab2"})
    assert told(api) == []
    api.send("PATCH", "/nodes/birch", {"labels": None})
    RefusedRequest.objects.update(at=timezone.now() - timedelta(hours=25))
    assert told(api) == []
