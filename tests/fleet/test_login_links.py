import pytest
from django.test import Client

from fleet.accounts import login_links
from fleet.accounts.models import User

NEW = {"new_password1": "a new password", "new_password2": "a new password"}


@pytest.fixture
def link(api):
    User.objects.create_user("ann", password="the forgotten one")
    return api.post("/users/ann/login-links").json()["url"]


def who(client):
    return client.get("/api/v1/me").json().get("username")


@pytest.mark.parametrize(
    ("method", "headers"),
    [
        ("HEAD", {}),
        ("GET", {"User-Agent": "Slackbot-LinkExpanding 1.0 (+https://api.slack.com/robots)"}),
        ("GET", {"User-Agent": "WhatsApp/2.23"}),
        ("GET", {"User-Agent": "Mozilla/5.0 (Windows NT 10.0) Chrome/120.0", "Accept": "text/html"}),
    ],
)
def test_a_previewer_neither_spends_a_link_nor_gets_in(link, method, headers):
    previewer, browser, later = Client(headers=headers), Client(), Client()
    for _ in range(2):
        assert previewer.generic(method, link).status_code == 200
    for client in (browser, later):
        client.post(link)
    assert [who(one) for one in (previewer, browser, later)] == [None, "ann", None]


def test_a_previewer_that_looks_like_a_program_leaves_the_link_to_its_person_and_is_put_out(link):
    previewer, browser = Client(), Client()
    previewer.get(link, follow=True)
    assert who(previewer) == "ann"
    browser.post(link)
    assert [who(previewer), who(browser)] == [None, "ann"]


def test_a_link_lets_a_person_set_one_new_password_and_unlocks_their_name(link):
    def log_in(password):
        return Client().post("/login", {"username": "ann", "password": password}).status_code

    assert [log_in("guess") for _ in range(5)][-1] == 429
    browser = Client()
    assert b"Set a new password" in browser.post(link, follow=True).content
    assert browser.post("/account", NEW).status_code == 302
    assert log_in(NEW["new_password1"]) == 302
    assert b"old_password" in browser.get("/account").content


def test_the_old_password_is_needed_again_after_an_hour(link, monkeypatch):
    browser = Client()
    browser.post(link)
    monkeypatch.setattr(login_links, "SETS_PASSWORD_FOR", -login_links.SETS_PASSWORD_FOR)
    assert browser.post("/account", NEW).status_code == 200
    assert User.objects.get(username="ann").check_password("the forgotten one")
