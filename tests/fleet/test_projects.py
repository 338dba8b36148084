"""Projects that jobs make by naming them, and merging or removing one."""

import importlib

import pytest
from django.apps import apps
from django.test import Client

from fleet.accounts import audit
from fleet.cluster import limits
from fleet.jobs.models import Job, Project, Sweep
from tests.fleet.standins import card, plan

GPU = {"gpus": 1}


@pytest.fixture
def node(host):
    return host(cards=[card(index) for index in range(4)])


def states(api, *jobs):
    plan()
    return [api.job(job)["state"] for job in jobs]


def names(api):
    return [one["name"] for one in api.get("/projects").json()["items"]]


def merge(api, source, into, **options):
    return api.post(f"/projects/{source}/merge", {"into": into, **options})


def test_a_named_project_draws_on_default_until_an_admin_gives_it_a_quota(api, node, person):
    ann = person("ann")
    api.put("/projects/default", quota={"gpus": 1})
    jobs = [ann.submit(resources=GPU, project=name) for name in ("default", "mine", "Default")]
    assert states(api, *jobs) == ["running", "queued", "queued"]
    mine = api.put("/projects/mine", quota={}, members_only=False)  # As the CLI of 0.1.0 sends --open.
    assert (mine["draws_on"], mine["limits"]) == ("default", [{"resource": "gpus", "most": 1, "held": 1}])
    assert "count against that of" in ann.page("/projects/mine")
    assert api.put("/projects/mine", quota={"gpus": 1})["draws_on"] == "mine"
    assert states(api, *jobs) == ["running", "running", "queued"]
    shared = api.put("/projects/mine", own_quota=False)
    assert (shared["max_gpus"], shared["held"]["gpus"], shared["limits"][0]["held"]) == (None, 1, 2)


def test_no_way_of_choosing_a_project_gets_round_a_limit(api, node, person):
    ann = person("ann")
    api.put("/projects/default", quota={"gpus": 1})
    first, edited = (ann.submit(resources=GPU) for _ in range(2))
    assert ann.send("PATCH", f"/jobs/{edited}", {"project": "edited"}).status_code == 200
    rerun = ann.post(f"/jobs/{first}/rerun", {"changes": {"project": "rerun"}}).json()["id"]
    sweep = {"command": "echo {n}", "sweep": {"n": [1, 2]}, "project": "swept", "resources": GPU}
    swept = ann.post("/sweeps", sweep).json()["job_ids"]
    script = {"script": "#!/bin/sh\n#SBATCH --account=batch --gres=gpu:1\nid"}
    batch = ann.post("/jobs", ann.post("/jobs/from-sbatch", script).json()).json()["id"]
    assert states(api, first, edited, rerun, batch, *swept) == ["running"] + ["queued"] * 5
    assert names(api) == ["default", "edited", "rerun", "swept", "batch"]


def test_a_persons_limit_counts_all_their_projects_and_can_be_lifted(api, node, person):
    ann = person("ann")
    api.put("/projects/open", members_only=False)
    api.send("PATCH", "/users/ann", {"max_gpus": 1})
    jobs = [ann.submit(resources=GPU), ann.submit(resources=GPU, project="open"), api.submit(resources=GPU)]
    assert states(api, *jobs) == ["running", "queued", "running"]
    assert ann.get("/me").json()["limits"] == [{"resource": "gpus", "most": 1, "held": 1}]
    assert "1 of 1 card<" in ann.page("/account") and "1 of 1 card<" in api.page("/people")
    assert api.send("PATCH", "/users/ann", {"email": "ann@lab.example"}).json()["max_gpus"] == 1
    assert ann.send("PATCH", "/me", {"email": ""}).json()["max_gpus"] == 1
    assert api.send("PATCH", "/users/ann", {"max_gpus": -1}).status_code == 422
    assert api.send("PATCH", "/users/ann", {"max_gpus": None}).json()["limits"] == []
    assert states(api, *jobs) == ["running"] * 3


def test_the_upgrade_binds_the_projects_that_were_made_by_naming(api, node):
    audit.record(api.user, "Set project opened: {}")
    for name in ("named", "opened", "limited", "closed", "looked-at"):
        api.submit(project=name)
    audit.record(api.user, "Set project looked-at: {}")
    Project.objects.filter(name="limited").update(max_jobs=3)
    Project.objects.filter(name="closed").update(members_only=True)
    importlib.import_module("fleet.jobs.migrations.0005_project_quotas").keep_admins_projects_apart(
        apps, None
    )
    assert {name for name, holder in limits.load().draws_on.items() if holder != name} == {
        "named",
        "looked-at",
    }


@pytest.mark.parametrize("typed", ["visoin", "VISION"])
def test_the_preview_says_that_a_project_is_new_and_names_the_nearest(api, node, typed):
    for name in ("vision", "speech"):
        api.put(f"/projects/{name}")
    note = api.post("/jobs/preview", {"command": "true", "project": typed}).json()["notes"][0]
    assert f"{typed} is new" in note and "nearest existing project is vision" in note
    form = api.browser.post("/submit/preview", {"kind": "command", "project": typed}).content.decode()
    assert note in form and typed not in names(api)
    assert not api.post("/jobs/preview", {"command": "true", "project": "vision"}).json()["notes"]


def test_an_admin_can_turn_off_making_projects_by_naming(api, node, person):
    ann = person("ann")
    ann.submit(project="vision")
    assert api.put("/project-policy", create_by_naming=False) == ann.get("/project-policy").json()
    for route in ("/jobs", "/jobs/preview"):
        refused = ann.post(route, {"command": "true", "project": "Vision"})
        assert refused.status_code == 403 and "the nearest is vision" in refused.json()["detail"]
    assert ann.submit() and ann.submit(project="vision")


def test_a_merge_moves_all_that_a_project_has(api, node, person):
    ann = person("ann")
    api.put("/projects/vision", members_only=False)
    ended = [ann.submit(resources=GPU, project=name) for name in ("vision", "visoin")]
    running = ann.submit(resources=GPU, project="visoin")
    node.start()
    for job in ended:
        node.end(job)
    sweep = ann.post("/sweeps", {"command": "echo {n}", "sweep": {"n": [1]}, "project": "visoin"}).json()[
        "id"
    ]
    api.put("/projects/visoin/members/ann", role="admin")
    api.put("/secrets/KEY", value="hunter2", project="visoin")
    token = ann.post("/tokens", {"name": "ci", "project": "visoin"}).json()["token"]

    assert "3 jobs, 1 sweep, 1 secret" in merge(api, "visoin", "vision", dry_run=True).json()["notice"]
    assert names(api) == ["vision", "visoin"]
    assert merge(api, "visoin", "vision", expose=True).json()["applied"]

    node.end(running)
    assert set(Job.objects.values_list("project__name", "spec__project")) == {("vision", "vision")}
    assert Sweep.objects.values_list("project__name", "spec__project").get(pk=sweep) == ("vision", "vision")
    assert [(row["name"], row["jobs"]) for row in api.get("/usage", by="project").json()["rows"]] == [
        ("vision", 4)
    ]
    assert api.get("/projects/vision").json()["members"] == {"ann": "member"}
    assert (
        ann.submit(project="vision", secrets=["KEY"])
        and ann.post(f"/jobs/{running}/rerun").status_code == 201
    )
    assert (
        Client(headers={"Authorization": f"Bearer {token}"}).get(f"/api/v1/jobs/{running}/logs").status_code
        == 200
    )
    assert names(api) == ["vision"]


def test_a_merge_that_shows_someone_more_needs_consent(api, node, person):
    person("bob")
    api.put("/projects/private")
    api.put("/projects/open", members_only=False)
    api.put("/projects/open/members/bob")
    api.put("/secrets/KEY", value="hunter2", project="private")
    api.submit(project="private")
    refused = merge(api, "private", "open")
    assert refused.status_code == 409 and "private" in names(api)
    assert "bob will be able to read the jobs of private" in refused.json()["detail"]
    assert (
        "Everyone will be able to use, and so learn, the secrets of private: KEY" in refused.json()["detail"]
    )
    api.put("/secrets/KEY", value="another", project="open")
    assert "Both projects have a secret KEY" in merge(api, "private", "open", expose=True).json()["detail"]


def test_moved_jobs_count_against_their_new_quota_and_are_paused_where_their_owner_may_not_submit(
    api, node, person
):
    api.put("/projects/closed", quota={"gpus": 1})
    api.put("/projects/default", quota={"gpus": 1})
    running, waiting = (api.submit(resources=GPU, project="stray") for _ in range(2))
    anns = person("ann").submit(resources=GPU, project="stray")
    assert merge(api, "stray", "closed").json()["paused_jobs"] == [anns]
    assert states(api, running, waiting, api.submit(resources=GPU)) == ["running", "queued", "running"]
    assert "closed" in api.job(waiting)["placement"]["summary"]


def test_removing_a_project_gives_its_jobs_to_default_and_revokes_its_tokens(api, node, person):
    ann = person("ann")
    job = ann.submit(project="stray")
    api.put("/projects/stray/members/ann")
    ann.post("/tokens", {"name": "ci", "project": "stray"})
    api.put("/secrets/KEY", value="hunter2", project="stray")
    assert "has the secret KEY" in api.send("DELETE", "/projects/stray").json()["detail"]
    api.send("DELETE", "/secrets/KEY?project=stray")
    assert "ci of ann is revoked" in api.send("DELETE", "/projects/stray?dry_run=true").json()["notice"]
    assert names(api) == ["stray"] and ann.user.tokens.count() == 2
    assert api.send("DELETE", "/projects/stray").status_code == 200
    assert (api.job(job)["project"], ann.user.tokens.count()) == ("default", 1)
    assert api.get("/projects/default").json()["members"] == {}
    assert api.send("DELETE", "/projects/default").status_code == 409
