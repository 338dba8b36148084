from datetime import timedelta

import pytest
from axes.models import AccessAttempt
from django.test import Client
from django.utils import timezone

from fleet.accounts.models import Token, User
from tests.support.archives import tar_of

PROXY = {"X-Gpufleet-Proxy-Secret": "a long shared secret"}


def trail(api, **filters):
    return [(one["username"], one["text"]) for one in api.get("/audit", **filters).json()["items"]]


def test_a_new_person_gets_in_by_their_link_and_is_asked_for_a_password(api):
    link = api.post("/users", {"username": "ann"}).json()["url"]
    assert b"Set a password" in Client().get(link, follow=True).content
    assert "taken" in api.post("/users", {"username": "Ann"}).json()["detail"]


def test_switching_a_person_off_ends_their_token_and_their_login_for_good(api, person):
    ann = person("ann")
    for active in (False, True):
        api.send("PATCH", "/users/ann", {"active": active})
    assert (ann.get("/me").status_code, ann.browser.get("/").status_code) == (401, 302)


def test_the_last_admin_stays_one(api):
    assert "last admin" in api.send("PATCH", "/users/root", {"role": "member"}).json()["detail"]
    assert api.get("/me").json()["role"] == "admin"


def test_a_token_expires_shows_its_use_and_can_be_revoked(person):
    ann = person("ann")
    made = ann.post("/tokens", {"name": "laptop", "expires_in": "1h"}).json()
    laptop = Client(headers={"Authorization": f"Bearer {made['token']}"})
    assert laptop.get("/api/v1/me").status_code == 200
    assert ann.get("/tokens").json()["items"][-1]["last_used_at"]
    assert Token.objects.get(pk=made["id"]).expires_at < timezone.now() + timedelta(hours=1)
    ann.send("DELETE", f"/tokens/{made['id']}")
    assert laptop.get("/api/v1/me").status_code == 401
    assert ann.post("/tokens", {"name": "ever", "expires_in": "900d"}).status_code == 422


def test_priority_goes_as_high_as_an_admin_allows(api, host, person):
    host()
    ann = person("ann")
    assert (
        "priority: yours go up to 50"
        in ann.post("/jobs", {"command": "true", "priority": 80}).json()["detail"]
    )
    api.send("PATCH", "/users/ann", {"max_priority": 80})
    assert ann.job(ann.submit(priority=80))["priority"] == 80
    api.send("PATCH", "/users/ann", {"max_priority": 20})
    assert ann.job(ann.submit())["priority"] == 20


def test_an_upload_is_for_its_sender_and_the_project_that_it_was_used_in(api, host, person):
    host()
    ann, bob = person("ann"), person("bob")
    api.put("/projects/vision")
    api.put("/projects/vision/members/ann")
    code = ann.upload(tar_of({"a.py": ""}))
    ann.submit(code=code, project="vision")
    assert bob.post("/jobs", {"command": "true", "code": code}).status_code == 422
    api.put("/projects/vision/members/bob", role="viewer")
    assert bob.submit(code=code)
    assert bob.post("/jobs", {"command": "true", "project": "vision"}).status_code == 403


@pytest.mark.parametrize("page", ["/login", "/admin/login/"])
def test_five_wrong_passwords_lock_the_name_for_a_while(api, page):
    User.objects.create_superuser("ann", password="the right one")

    def log_in(password):
        return Client().post(page, {"username": "ann", "password": password, "next": "/"}).status_code

    assert [log_in("wrong") for _ in range(5)] == [200] * 4 + [429]
    assert log_in("the right one") == 429
    AccessAttempt.objects.update(attempt_time=timezone.now() - timedelta(minutes=16))
    assert log_in("the right one") == 302
    assert ("", "A login as ann failed") in trail(api)


def test_a_proxy_that_proves_itself_signs_people_in(api, settings):
    settings.SSO_HEADER, settings.SSO_SECRET = "X-User", PROXY["X-Gpufleet-Proxy-Secret"]
    browser = Client()
    for forged in ({"X-User": "root"}, {"X-User": "root", "X-Gpufleet-Proxy-Secret": "guess"}):
        assert browser.get("/", headers=forged).status_code == 302
    for name in ("Ann@lab.example", "bob"):
        assert browser.get("/", headers=PROXY | {"X-User": name}).status_code == 200
        me = browser.get("/api/v1/me").json()
        assert (me["username"], me["role"]) == (name.lower(), "member")
    api.send("PATCH", "/users/bob", {"active": False})
    for name in ("bob", "no name", ".dotted", "a@b"):
        assert Client().get("/", headers=PROXY | {"X-User": name}).status_code == (
            200 if name == "a@b" else 403
        )


def test_without_the_setting_the_header_means_nothing(api):
    assert Client().get("/", headers={"X-User": "root", "X-Gpufleet-Proxy-Secret": ""}).status_code == 302


def test_the_audit_trail_says_who_did_what_and_holds_no_secret(api, host, person):
    host()
    ann = person("ann")
    ann.put("/secrets/KEY", value="hunter2")
    job = ann.submit()
    api.post(f"/jobs/{job}/cancel")
    api.post("/nodes/birch/cordon", {"reason": "dust"})
    assert trail(api)[:4] == [
        ("root", "Node birch: Cordoned: dust"),
        ("root", f"Cancelled job {job}"),
        ("ann", f"Submitted job {job}"),
        ("ann", "Set the secret KEY of ann"),
    ]
    assert len(trail(api, user="ann", q="SECRET")) == 1
    assert api.get("/audit").json()["items"][0]["address"] == "127.0.0.1"
