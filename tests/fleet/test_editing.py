"""Editing jobs in place, waiting for jobs or for a time, keeping off nodes, and cancelling many."""

import html
import json
import re
import time
from datetime import UTC, datetime, timedelta

import pytest

import scheduler
from tests.fleet.standins import card, plan
from tests.fleet.test_sharing import job_file


def edit(api, job, changes):
    answer = api.send("PATCH", f"/jobs/{job}", changes)
    plan()
    return answer


def test_the_suggestion_on_a_waiting_jobs_page_starts_that_same_job(api, host):
    node = host(cards=[card()])
    api.submit(resources={"vram": "12GiB"})
    job = api.submit(resources={"vram": "16GiB", "cpus": 2})
    child = api.submit(after=[job])
    placement = api.job(job)["placement"]
    assert placement["suggestion"].startswith("At 8 GiB")
    offered = re.search(r'data-as="json" value="([^"]+)"', api.page(f"/jobs/{job}"))[1]
    assert json.loads(html.unescape(offered)) == placement["suggested_changes"] == {"resources.vram": "8GiB"}
    assert edit(api, job, {"changes": placement["suggested_changes"]}).status_code == 200
    assert job in node.start() and api.job(child)["state"] == "queued"
    assert (node.orders[job]["cards"][0]["vram_mb"], node.orders[job]["cpus"]) == (8192, 2)
    assert "Edited by root: resources.vram is 8GiB." in api.events(job)


def test_a_section_is_merged_and_an_empty_value_removes_a_setting(api, host):
    host()
    job = api.submit(resources={"cpus": 2}, time_limit="1h", after=[api.submit()], env={"A": "1"})
    spec = edit(api, job, {"resources": {"ram": "1GiB"}, "time_limit": "", "env": {"B": ""}}).json()["spec"]
    assert (spec["resources"], spec["env"]) == ({"cpus": 2, "ram": "1GiB"}, {"A": "1", "B": ""})
    assert "time_limit" not in spec


@pytest.mark.parametrize(
    ("changes", "told"),
    [
        ({"resources.gpus": 9}, "resources.gpus"),
        ({"time_limt": "1h"}, "did you mean time_limit"),
        ({"kind": "hold"}, "can't be changed"),
        ({"after_any": [3]}, "would wait for itself"),
        ({"after": [2]}, "would wait for itself"),
        ({}, "Name a setting"),
    ],
)
def test_a_refused_edit_changes_nothing(api, host, changes, told):
    host()
    first = api.submit()
    job = api.submit(after=[first])
    api.submit(after=[job])
    changes = {key: [first + n - 1 for n in one] if "after" in key else one for key, one in changes.items()}
    before = api.job(job)["spec"]
    assert told in edit(api, job, changes).json()["detail"]
    assert api.job(job)["spec"] == before


def test_a_plan_made_before_an_edit_does_not_start_the_job(api, host, monkeypatch):
    node, real = host(), scheduler.Planner.plan
    job = api.post("/jobs", {"command": "true"}).json()["id"]

    def plan_and_be_overtaken(*arguments):
        monkeypatch.undo()
        made = real(*arguments)
        api.send("PATCH", f"/jobs/{job}", {"resources.cpus": 3})
        return made

    monkeypatch.setattr(scheduler.Planner, "plan", plan_and_be_overtaken)
    plan()
    plan()
    assert node.start() == [job] and node.orders[job]["cpus"] == 3


def test_a_running_job_takes_a_new_time_limit_and_nothing_else(api, host):
    node = host()
    job = api.submit(time_limit="1h")
    node.start()
    assert "only its time_limit" in edit(api, job, {"command": "id"}).json()["detail"]
    assert edit(api, job, {"time_limit": "2-00:00:00"}).json()["spec"]["time_limit"] == "2d"
    node.sync()
    assert node.wanted[node.launches[job]]["time_limit_s"] == 2 * 86400
    node.facts["keeps_workdir"] = False
    node.sync()
    assert "too old" in edit(api, job, {"time_limit": "3h"}).json()["detail"]
    node.end(job)
    assert "gpufleet rerun" in edit(api, job, {"time_limit": "3h"}).json()["detail"]


def test_an_edit_keeps_a_priority_that_an_admin_gave_and_cannot_raise_one(api, host, person):
    host()
    member = person("member")
    job = member.submit(after=[api.submit()])
    api.post(f"/jobs/{job}/priority", {"priority": 90})
    assert edit(member, job, {"name": "other"}).json()["priority"] == 90
    assert edit(member, job, {"priority": 95}).status_code == 403


def test_an_edited_fine_tune_is_sized_again(api, host):
    node = host(cards=[card()])
    job = api.submit(None, **job_file({}), after=[api.submit()])
    node.answer(weights_mb=1000)
    edit(api, job, {"adapter.base_model": "other/model"})
    assert "other/model" in str(node.answer(weights_mb=5000))
    assert api.job(job)["memory"]["weights_mb"] == 5000


@pytest.mark.parametrize("reason", ["completed", "exit_code", "cancelled"])
def test_after_any_starts_however_its_parent_ends_and_gets_its_files(api, host, reason):
    node = host()
    parent = api.submit()
    child = api.submit(after_any=[parent])
    assert node.start() == [parent]
    assert api.job(child)["placement"]["summary"] == f"It waits for job {parent} to end."
    node.put(parent, "notes", b"so far")
    node.end(parent, reason)
    assert node.start() == [child]
    assert node.files_for(child) == {f"inputs/{parent}/notes": b"so far"}
    assert "after_any" not in node.orders[child]["spec"]


def test_a_job_waits_for_its_time_and_its_eta_knows(api, host, monkeypatch):
    node = host()
    job = api.submit(start_at=(datetime.now(UTC) + timedelta(hours=1)).isoformat(), time_limit="10m")
    assert node.start() == [] and api.job(job)["eta"]["start_p50_s"] == pytest.approx(3600, abs=60)
    later = time.time() + 3601
    monkeypatch.setattr("fleet.planning.planner.time", type("clock", (), {"time": lambda: later}))
    plan()
    assert node.start() == [job]
    assert "zone" in api.post("/jobs", {"command": "id", "start_at": "2030-01-01T10:00"}).json()["detail"]


def test_a_job_keeps_off_the_nodes_that_it_excludes(api, host):
    birch, cedar = host("birch"), host("cedar", cpus=2)
    jobs = [api.submit(resources={"exclude": ["Birch", "oak"]}) for _ in range(3)]
    assert (birch.start(), cedar.start()) == ([], jobs[:2])
    assert cedar.orders[jobs[0]]["spec"]["resources"] == {}
    assert "resources.exclude: there is no node oak today." in api.events(jobs[0])
    assert api.job(jobs[2])["placement"]["suggested_changes"] == {"resources.exclude": None}
    refusal = api.post("/jobs", {"command": "id", "resources": {"exclude": "birch, cedar"}}).json()
    assert refusal["errors"][0]["field"] == "resources.exclude"


def test_a_filter_cancels_only_the_callers_own_jobs_unless_it_names_an_owner(api, host, person):
    host(cpus=1)
    member = person("member")
    running, mine, kept, theirs = [*map(api.submit, ("lr a", "lr b", "other")), member.submit("lr c")]
    assert "Cancel your 2 matching jobs" in api.page("/jobs?q=lr")
    assert api.post("/jobs/cancel", {"q": "lr", "dry_run": True}).json()["job_ids"] == [running, mine]
    assert api.post("/jobs/cancel", {"q": "lr", "state": "queued"}).json()["job_ids"] == [mine]
    assert member.post("/jobs/cancel", {"owner": "root"}).json() == {"job_ids": [], "not_allowed": 2}
    for too_wide in ({}, {"nmae": "lr", "state": ["queued"]}):
        assert api.post("/jobs/cancel", too_wide).status_code == 422
    states = [api.job(job)["state"] for job in (running, mine, kept, theirs)]
    assert states == ["running", "cancelled", "queued", "queued"]


def test_all_but_the_best_of_a_sweep_are_cancelled_once_there_is_a_best(api, host):
    node = host(cpus=3)
    sweep = api.post("/sweeps", {"command": "echo {n}", "sweep": {"n": "1..4"}}).json()
    plan()
    cancel = f"/sweeps/{sweep['id']}/cancel"
    assert "nothing was cancelled" in api.post(cancel, {"keep_best": 1}).json()["detail"]
    for job, loss in zip(node.start(), (3, 1, 2), strict=True):
        node.report(job, metrics=b'{"loss": %d}\n' % loss)
    assert api.page(f"/sweeps/{sweep['id']}").count('aria-label="Cancel job') == 4
    api.post(cancel, {"keep_best": 1})
    jobs = map(api.job, sweep["job_ids"])
    assert [job["cancel_requested"] or job["state"] == "cancelled" for job in jobs] == [1, 0, 1, 1]
