"""What happens to the jobs, tokens and logins of someone who is switched off or shut out of a project."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.accounts.models import User
from fleet.lifecycle.jobs import requeue_after_node_fault
from tests.fleet.admin_forms import shown_in
from tests.fleet.standins import card, plan

WHOLE = {"project": "vision", "resources": {"gpus": 1}}


@pytest.fixture
def ann(api, person):
    ann = person("ann")
    api.put("/projects/vision")
    api.put("/projects/vision/members/ann")
    return ann


def edit_in_admin(api, user, page=None, **edits):
    path = f"/admin/accounts/user/{user.pk}/change/"
    return api.browser.post(path, shown_in(page or api.page(path), **edits), follow=True).content.decode()


@pytest.mark.parametrize(
    "change",
    [
        ("PATCH", "/users/ann", {"active": False}),
        ("PATCH", "/users/ann", {"role": "viewer"}),
        ("DELETE", "/projects/vision/members/ann"),
        ("PUT", "/projects/vision/members/ann", {"role": "viewer"}),
    ],
)
def test_their_queued_jobs_are_paused_and_the_admin_is_told(api, host, ann, change):
    node = host(cards=[card()])
    running, queued = ann.submit(retries=1, **WHOLE), ann.submit(**WHOLE)
    booked = ann.submit(
        None, kind="hold", start_at=(timezone.now() + timedelta(days=30)).isoformat(), **WHOLE
    )
    node.start()
    told = api.send(*change).json()
    assert told["paused_jobs"] == [queued, booked]
    assert f"Paused queued jobs {queued}, {booked}" in told["notice"] and f"job {running}" in told["notice"]
    node.end(running, "exit_code")
    assert [(one["state"], one["paused"]) for one in map(api.job, (running, queued))] == [
        ("queued", True)
    ] * 2
    assert ann.post(f"/jobs/{queued}/resume").status_code >= 400
    api.post(f"/jobs/{queued}/resume")
    plan()
    assert api.job(queued)["state"] == "running"


def test_closing_a_project_pauses_the_jobs_of_outsiders_alone(api, host, ann, person):
    host()
    api.put("/projects/vision", members_only=False)
    _, outsiders = (one.submit(wait_for_hardware=True, **WHOLE) for one in (ann, person("bob")))
    assert api.put("/projects/vision", members_only=True)["paused_jobs"] == [outsiders]


def test_a_job_that_a_faulty_node_gives_back_stays_paused(api, host, ann):
    node = host(cards=[card()])
    job = ann.submit(**WHOLE)
    node.start()
    node.end(job, "exit_code")
    api.send("PATCH", "/users/ann", {"active": False})
    requeue_after_node_fault(job, "Its node was at fault.")
    plan()
    assert api.job(job)["paused"]


def test_switching_off_in_the_admin_pauses_jobs_and_ends_tokens_for_good(api, host, ann):
    job = ann.submit(wait_for_hardware=True, **WHOLE)
    assert f"Paused queued job {job}" in edit_in_admin(api, ann.user, is_active=False)
    edit_in_admin(api, ann.user, is_active="on")
    assert User.objects.get(username="ann").is_active
    assert (ann.get("/me").status_code, ann.browser.get("/").status_code) == (401, 302)


def test_a_stale_admin_page_switches_nobody_back_on(api, ann):
    stale = api.page(f"/admin/accounts/user/{ann.user.pk}/change/")
    api.send("PATCH", "/users/ann", {"active": False, "max_gpus": 2})
    edit_in_admin(api, ann.user, stale, email="ann@lab.example")
    now = User.objects.values_list("is_active", "max_gpus", "email").get(username="ann")
    assert now == (False, 2, "ann@lab.example")


def test_the_admin_site_keeps_the_last_admin(api):
    for box in ("is_active", "is_superuser"):
        assert "root is the last admin" in edit_in_admin(api, api.user, **{box: False})
    api.browser.post(f"/admin/accounts/user/{api.user.pk}/delete/", {"post": "yes"})
    chosen = {"action": "delete_selected", "_selected_action": api.user.pk, "post": "yes"}
    api.browser.post("/admin/accounts/user/", chosen)
    assert api.get("/me").json()["role"] == "admin"


def test_no_link_is_made_for_someone_who_is_switched_off(api, ann):
    api.send("PATCH", "/users/ann", {"active": False})
    assert "Switch them on first" in api.post("/users/ann/login-links").json()["detail"]
