"""People, projects, data sets and secrets, in Chromium, from the CLI and from the Python client."""

import json

import httpx2
import pytest
from playwright.sync_api import expect

from gpufleet.client import Client
from tests.e2e.test_day import send
from tests.support.browser import log_in

WAITING = {"resources": {"node": "elm"}, "wait_for_hardware": True}


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch", "--cpus", 2)
    return server


@pytest.fixture(scope="module")
def client(lab):
    return Client(lab.url, lab.connection.token)


@pytest.fixture(scope="module")
def logged_in(lab, browser):
    return log_in(browser, lab)


@pytest.fixture
def page(logged_in):
    """The admin's page. It notes each question in `asked`, and answers as `agrees` says."""
    page = logged_in.context.new_page()
    page.asked, page.agrees, errors = [], True, []
    page.on(
        "dialog", lambda one: (page.asked.append(one.message), one.accept() if page.agrees else one.dismiss())
    )
    page.on("pageerror", errors.append)
    yield page
    page.close()
    assert not errors


def test_a_previewed_link_lets_its_person_set_a_new_password_once(lab, browser, page):
    page.goto("/people")
    send(page, "add-person", username="ann lee", email="ann@lab.example")
    expect(page.locator("#trouble")).to_contain_text("Name: 'ann lee' is not a valid username")
    send(page, "add-person", username="ann")
    expect(page.locator("#shown-url")).to_contain_text("Send ann this link")
    expect(page.get_by_label("Email of ann")).to_have_value("ann@lab.example")
    ann = browser.new_context().new_page()
    for heading, password in (
        ("Set a password", "the first phrase"),
        ("Set a new password", "another phrase"),
    ):
        with page.expect_response("**/login-links") as made:
            page.locator("[data-person=ann]").get_by_role("button", name="Login link").click()
        link = made.value.json()["url"]
        for agent in ("Slackbot-LinkExpanding 1.0", "python-httpx"):
            httpx2.get(link, headers={"User-Agent": agent}, follow_redirects=True, trust_env=False)
        ann.goto(link)
        expect(ann.locator("#password h2")).to_have_text(heading)
        send(ann, "password", new_password1=password, new_password2=password)
        expect(ann.locator("main")).to_contain_text("Your password is set")
        ann.context.clear_cookies()
        page.reload()
    ann.goto(link)
    expect(ann.locator("main")).to_contain_text("was used or has expired")
    ann.context.close()


def test_the_people_page_tells_of_paused_jobs_and_undoes_no_change_made_elsewhere(lab, client, page):
    bob = {"Authorization": f"Bearer {lab.add_person('bob')}"}
    job = lab.http.post("/jobs", json={"command": "true", **WAITING}, headers=bob).json()["id"]
    second = page.context.new_page()
    for tab in (page, second):
        tab.goto("/people")
    second.locator("[data-person=bob]").get_by_label("Active").uncheck()
    second.get_by_label("Most cards of bob").fill("2")
    second.keyboard.press("Enter")
    expect(second.locator("#trouble")).to_contain_text(f"Paused queued job {job}")
    second.close()
    page.get_by_label("Email of bob").fill("bob@lab.example")
    page.keyboard.press("Enter")
    expect(page.locator("[data-person=bob]")).to_contain_text("switched off")
    expect(page.locator("[data-person=bob]")).to_contain_text("0 of 2 cards")
    [now] = [one for one in client.users() if one.username == "bob"]
    assert (now.active, now.email, now.max_gpus) == (False, "bob@lab.example", 2)
    assert lab.cli_json("users", "set", "bob", "--max-gpus", "none", "--max-jobs", 1)["limits"] == [
        {"resource": "jobs", "most": 1, "held": 0}
    ]


def test_adding_under_a_used_name_asks_first_and_a_missing_path_is_warned_of(lab, client, page, tmp_path):
    assert "Warning: " in lab.cli("datasets", "set", "scans", "/no/such").stderr
    page.agrees = False
    page.goto("/datasets")
    expect(page.locator("#dataset-scans")).to_contain_text("does not exist on birch")
    with page.expect_event("dialog"):
        send(page, "set-dataset", name="scans", paths=str(tmp_path))
    assert "already a data set scans, at *=/no/such" in page.asked[0]
    assert client.datasets()[0].paths == {"*": "/no/such"}
    page.agrees = True
    send(page, "set-dataset")
    expect(page.locator("#dataset-scans")).to_contain_text(str(tmp_path))
    expect(page.locator("#dataset-scans .warning")).to_have_count(0)

    lab.http.put("/destinations/chat", json={"url": "json://127.0.0.1:1"})
    page.goto("/destinations")
    with page.expect_event("dialog"):
        send(page, "allow", name="chat", url="xml://127.0.0.1:1")
    expect(page.locator(".files")).to_contain_text("XML")
    assert "already a destination chat (JSON)" in page.asked[-1]


def test_the_account_page_stores_what_was_typed_once(lab, page):
    lab.http.put("/destinations/mail", json={"url": "json://127.0.0.1:1"})
    page.goto("/account")
    send(page, "set-secret", name="a/b", value="hunter2")
    expect(page.locator("#trouble")).to_contain_text("Name: must have letters or digits, and no slash")
    page.fill("#secret-name", "KEY")
    page.press("#secret-value", "Enter")
    expect(page.locator("#secrets .files")).to_contain_text("KEY")
    assert lab.run("echo ${#KEY}", secrets=["KEY"])["log"] == "7\n"

    page.fill("#token-name", "clicked")
    page.get_by_role("button", name="Make a token").click(click_count=3, delay=100)
    expect(page.locator("#tokens .files")).to_contain_text("clicked")
    for event in ("succeeded", "failed"):
        page.get_by_label(event).uncheck()
    send(page, "wishes")
    expect(page.locator("#trouble")).to_contain_text("Saved")
    assert lab.get("/me/notifications")["notify_on"] == []
    assert "my laptop" not in {one["name"] for one in lab.get("/tokens")["items"]}


def test_stray_projects_are_merged_and_removed(lab, client, page):
    client.set_project("vision", gpus=1)
    jobs = [lab.submit("true", project=name, **WAITING) for name in ("visoin", "stray")]
    submitted = lab.cli("run", "--project", "typo", "--json", "true")
    assert "Project typo is new" in submitted.stderr
    jobs.append(json.loads(submitted.stdout)["id"])
    page.goto("/projects/visoin")
    expect(page.locator("main")).to_contain_text("Quota: shares that of default")
    send(page, "merge", into="vision")
    expect(page.locator("#trouble")).to_contain_text("Merged project visoin into vision")
    expect(page.locator("#use")).to_contain_text("0 of 1 card")
    assert "vision gets 1 job from visoin" in page.asked[0]
    page.goto("/projects/stray")
    send(page, "remove-project")
    page.get_by_label("A job may make a project").uncheck()
    send(page, "naming")
    expect(page.locator("#trouble")).to_contain_text("Saved")
    assert not client.project_policy().create_by_naming
    assert "--yes" in lab.cli("projects", "merge", "typo", "vision", check=False).stderr
    lab.cli("projects", "merge", "typo", "vision", "--yes")
    assert [lab.job(job)["project"] for job in jobs] == ["vision", "default", "vision"]
    assert "Project vision: 0 of 1 card" in lab.cli("limits").stdout
