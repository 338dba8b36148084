"""Jobs that run after others: in sweeps, and through a failure that was a node's fault."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleet.jobs.models import Event, Job, Sweep
from fleet.lifecycle import node_quarantine
from fleet.lifecycle.timeouts import TimeoutWatch
from tests.fleet.standins import card, plan


def sweep_of(api, count, **more):
    answer = api.post("/sweeps", {"command": "train {n}", "sweep": {"n": list(range(count))}, **more})
    assert answer.status_code == 201, answer.json()
    plan()
    return answer.json()["job_ids"]


def states(api, jobs):
    return {api.job(job)["state"] for job in jobs}


def test_a_sweep_after_a_sweep_waits_for_all_and_reads_their_files(api, host):
    node, first = host(), sweep_of(api, 3)
    second = sweep_of(api, 2, after=first)
    for done, job in enumerate(node.start(), start=1):
        assert states(api, second) == {"queued"}
        node.put(job, "model", b"of %d" % job)
        node.end(job)
        assert done == 3 or str(first[-1]) in api.job(second[0])["placement"]["summary"]
    assert node.start() == second
    assert node.files_for(second[1]) == {f"inputs/{job}/model": b"of %d" % job for job in first}
    assert f"#{second[1]}" in api.page(f"/jobs/{first[0]}")


def test_a_sweep_ends_with_a_parent_that_fails_and_comes_back_when_all_are_retried(api, host):
    node, first = host(), sweep_of(api, 2)
    second = sweep_of(api, 2, after=first)
    last = api.submit(after=[second[0]])
    for job in node.start():
        node.end(job, "exit_code")
    assert states(api, [*second, last, *sweep_of(api, 2, after=first)]) == {"cancelled"}
    api.post(f"/jobs/{first[0]}/retry")
    assert states(api, [*second, last]) == {"cancelled"}
    api.post(f"/jobs/{first[1]}/retry")
    assert states(api, [*second, last]) == {"queued"}


def test_a_sweep_after_a_sweep_costs_in_step_with_its_size(api, host):
    node = host(cpus=64)

    def cost(count):
        rows = (Event, Job.parents.through, Sweep.parents.through)
        before, first = sum(model.objects.count() for model in rows), sweep_of(api, count)
        with CaptureQueriesContext(connection) as statements:
            second = sweep_of(api, count, after=first)
        submitting = len(statements)
        for _ in range(2):
            for job in node.start():
                node.end(job)
        assert states(api, second) == {"succeeded"}
        return submitting, sum(model.objects.count() for model in rows) - before

    small, large = cost(4), cost(16)
    assert large[0] <= 4 * small[0] and large[1] <= 4 * small[1]


def test_a_job_that_a_quarantined_node_failed_comes_back_with_its_dependants(api, host):
    good, bad = host("good", cpus=4), host("bad", cpus=4)
    jobs = [api.submit(f"python train.py --seed {seed}") for seed in range(8)]
    children = {job: api.submit(after=[job]) for job in jobs}
    victims = bad.start()
    grandchild = api.submit(after=[children[victims[0]]])
    for job in victims:
        bad.end(job, "exit_code", took_s=2)
    dependants = [grandchild, *(children[job] for job in victims)]
    assert states(api, dependants) == {"cancelled"}
    for job in good.start():
        good.end(job, took_s=2)
    node_quarantine.review()
    assert api.node("bad")["state"] == "unhealthy" and states(api, dependants) == {"queued"}


@pytest.mark.parametrize(
    ("damage", "said"),
    [({"spec": {"command": "true", "retries": -1}}, "retries"), ({"request": {"gpus": 0}}, "stored request")],
)
def test_a_job_whose_stored_settings_are_no_longer_valid_fails_alone_and_says_why(api, host, damage, said):
    node = host()
    broken = api.post("/jobs", {"command": "true"}).json()["id"]
    child, other = (
        api.post("/jobs", {"command": "true", **more}).json()["id"] for more in ({"after": [broken]}, {})
    )
    Job.objects.filter(pk=broken).update(**damage)
    plan()
    assert node.start() == [other]
    assert (api.job(broken)["state"], api.job(child)["state"]) == ("failed", "cancelled")
    assert said in api.job(broken)["detail"] and said in api.page(f"/jobs/{broken}")


def test_a_running_job_whose_spec_is_no_longer_valid_holds_up_no_other(api, host):
    node, running = host(), api.submit()
    node.start()
    Job.objects.filter(pk=running).update(spec={"command": "true", "retries": -1})
    node.end(running)
    assert api.job(running)["state"] == "succeeded" and api.job(api.submit())["state"] == "running"


def test_a_job_whose_stored_request_is_unreadable_is_refused_a_retry(api, host):
    broken = api.post("/jobs", {"command": "true", "wait_for_hardware": True}).json()["id"]
    Job.objects.filter(pk=broken).update(spec={"command": "true"}, request={"gpus": 0})
    plan()
    assert "can't be read" in api.post(f"/jobs/{broken}/retry").json()["detail"]


def test_a_hold_whose_spec_is_no_longer_valid_expires_and_breaks_no_list(api, host):
    node = host(cards=[card()])
    hold = api.post("/jobs", {"kind": "hold", "time_limit": "1h", "resources": {"gpus": 1}}).json()["id"]
    plan()
    node.start()
    Job.objects.filter(pk=hold).update(spec={"kind": "hold", "retries": -1})
    assert api.get("/jobs").status_code == 200
    TimeoutWatch().check()
    assert node.told_to_stop(hold) == "expired"


def test_retrying_a_parent_reads_no_job_of_a_sweep_that_another_parent_still_blocks(api, host, monkeypatch):
    node, first = host(), sweep_of(api, 2)
    second = sweep_of(api, 3, after=first)
    for job in node.start():
        node.end(job, "exit_code")
    read, from_db = [], Job.from_db
    monkeypatch.setattr(Job, "from_db", lambda *row, **more: read.append(from_db(*row, **more)) or read[-1])
    assert api.post(f"/jobs/{first[0]}/retry").status_code == 200
    assert read and not {job.pk for job in read} & set(second)
