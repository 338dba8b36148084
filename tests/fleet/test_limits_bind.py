"""Limits as the planner applies them, and the reasons that it gives for waiting."""

from fleet.inventory.models import Node
from tests.fleet.standins import card, plan

CARD = {"resources": {"gpus": 1}}


def why(api, job_id):
    return api.job(job_id)["placement"]["summary"]


def test_naming_another_project_gives_no_more_cards_until_an_admin_gives_it_a_quota(api, person, host):
    ann, birch = person("ann"), host("birch", [card(index) for index in range(4)])
    api.put("/projects/default", quota={"gpus": 1})
    first = ann.submit(**CARD)
    preview = ann.post("/jobs/preview", {"command": "true", "project": "other", **CARD}).json()
    second = ann.submit(project="other", **CARD)
    assert birch.start() == [first]
    assert why(ann, second) == preview["placement"]["summary"]
    assert "Project other draws on the quota of project default." in why(ann, second)
    api.put("/projects/other", quota={"gpus": 1})
    plan()
    assert birch.start() == [second]


def test_a_persons_limit_holds_across_projects_and_holds_up_nobody_else(api, person, host):
    ann, bob, birch = person("ann"), person("bob"), host("birch", [card(index) for index in range(4)])
    api.send("PATCH", "/users/ann", {"max_gpus": 2})
    jobs = [ann.submit(project=name, **CARD) for name in "abc"] + [bob.submit(project="c", **CARD)]
    assert sorted(birch.start()) == [jobs[0], jobs[1], jobs[3]]
    assert "ann has 0 cards left of a personal limit of 2 cards" in why(ann, jobs[2])
    birch.end(jobs[0])
    assert birch.start() == [jobs[2]]


def test_the_admin_hears_of_a_job_that_is_over_a_limit_by_itself(api, person, host):
    ann, _ = person("ann"), host("birch", [card(0), card(1)])
    api.send("PATCH", "/users/ann", {"max_gpus": 1})
    ann.submit(resources={"gpus": 2})
    assert "can never start. It needs 2 cards, but the limit of ann is 1 card" in api.page("/")


def test_changing_one_limit_of_a_project_leaves_the_others(api):
    assert "is new" in api.put("/projects/vision", quota={"gpus": 3, "cpus": 8, "ram": "8GiB"})["notice"]
    changed = api.send("PATCH", "/projects/vision", {"quota": {"jobs": 5, "cpus": None}}).json()
    assert [changed[f"max_{name}"] for name in ("gpus", "cpus", "ram_mb", "jobs")] == [3, None, 8192, 5]


def test_why_names_a_drained_node_before_one_that_never_had_a_worker(api, host):
    Node.objects.create(name="absent").gpus.create(type="h100", vram_total_mb=81920)
    host("birch", [card()])
    api.post("/nodes/birch/drain", {"reason": "new fans", "deadline": "1h"})
    summary = why(api, api.submit(**CARD))
    assert "birch is cordoned (new fans)" in summary and "absent" not in summary
