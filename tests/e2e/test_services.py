"""Services: readiness, restarts, idleness, and what their pages can and can't reach."""

import json
import sys
from pathlib import Path

import httpx2
import pytest
from playwright.sync_api import expect
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from gpufleet.client import Client
from tests.support import stalls
from tests.support.browser import log_in
from tests.support.inbox import inbox
from tests.support.lab import gate
from tests.support.nvml import card
from tests.support.waiting import until

APP = [sys.executable, str(Path(__file__).with_name("stock") / "web_app.py"), "$PORT"]
WORKING = """
import os, time
while not os.path.exists("rest"):
    until_s = time.process_time() + 0.1
    while time.process_time() < until_s:
        pass
    time.sleep(0.1)
"""


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch", "--cpus", 16)
    return server


def ready(lab, job, attempt=1):
    job = lab.wait_for(job, lambda job: job["service"]["ready"] and len(job["attempts"]) == attempt)
    return job["service"]["url"]


@pytest.fixture(scope="module")
def app(lab):
    lab.http.put("/projects/vision", json={})
    job = lab.submit(APP, kind="service", project="vision", service={"ready_path": "/health"})
    return job, ready(lab, job)


def bearing(token):
    return {"Authorization": f"Bearer {token}"}


def test_requests_and_sockets_pass_with_none_of_the_persons_credentials(lab, app):
    job, url = app
    sent = {"Cookie": "of_a_proxy=1", "X-Forwarded-Access-Token": "2", "X-Gpufleet-User": "ann"}
    seen = lab.http.post(f"{url}echo/a%2Fb?q=%20", content=iter([b"x" * 3_000_000] * 2), headers=sent).json()
    assert (seen["target"], seen["size"], seen["has_key"]) == ("/echo/a%2Fb?q=%20", 6_000_000, True)
    assert seen["headers"]["x-gpufleet-user"] == "admin"
    assert not seen["headers"].keys() & {"authorization", "cookie", "x-forwarded-access-token"}
    assert not lab.http.get(f"{url}meddle").headers.keys() & {"x-accel-redirect", "clear-site-data"}
    cached = lab.http.get(f"{url}script.js").headers
    assert "no-cache" in cached["cache-control"]
    asked_again = [
        lab.http.get(f"{url}script.js", headers={"If-None-Match": tag}) for tag in (cached["etag"], '"1"')
    ]
    assert [answer.status_code for answer in asked_again] == [304, 200]
    assert httpx2.get(url, trust_env=False).status_code == 401
    talk = {"additional_headers": bearing(lab.connection.token), "subprotocols": ["a", "b"], "max_size": None}
    with connect(f"ws{url[4:]}socket", proxy=None, **talk) as socket:
        for message in ("text", b"\xff" * 3_000_000, ""):
            socket.send(message)
            assert socket.recv() == message
        socket.send("close")
        with pytest.raises(ConnectionClosed, match="4001"):
            socket.recv()
        assert socket.subprotocol == "b"
    with Client(lab.url, lab.connection.token).forward(job) as port:
        assert not httpx2.post(f"http://127.0.0.1:{port}/echo", trust_env=False).json()["has_key"]


def test_a_project_gets_in_only_while_it_is_shared(lab, app):
    (job, url), ann = app, bearing(lab.add_person("ann"))
    lab.http.put("/projects/vision/members/ann", json={"role": "member"})
    assert f"gpufleet share {job}" in lab.http.get(url, headers=ann).json()["detail"]
    lab.cli("share", job)
    with connect(f"ws{url[4:]}socket", additional_headers=ann, proxy=None) as socket:
        lab.post(f"/jobs/{job}/share", share="owner")
        with pytest.raises(ConnectionClosed):
            socket.recv(timeout=90)


def test_a_jobs_page_reaches_neither_the_dashboard_nor_another_job_as_its_visitor(lab, app, browser):
    (job, url), other = app, ready(lab, lab.submit(APP, kind="service"))
    page = log_in(browser, lab, timezone_id="Asia/Tokyo")
    page.goto("/submit")
    until(lambda: len(page.context.cookies()) == 3, "the cookies of the login, the form and the zone")
    page.goto(f"{other}meddle")
    page.goto(f"/jobs/{job}")
    with page.context.expect_page() as opened:
        page.click("#open")
    visit = opened.value
    visit.wait_for_url(url)
    assert visit.evaluate("document.cookie") == "shown=1"
    assert "cookie" not in visit.evaluate("fetch('/echo', {method: 'POST'}).then(r => r.json())")["headers"]

    before = len(lab.get("/jobs")["items"])
    tried = visit.evaluate(
        """async ([api, other, job]) => {
          const body = JSON.stringify({ command: "id" }), credentials = "include";
          const headers = { "X-Requested-With": "gpufleet" };
          const read = (...asked) => fetch(...asked).then((r) => r.text(), () => "refused");
          const socket = (url) => new Promise((done) => Object.assign(
            new WebSocket(url.replace("http", "ws")),
            { onopen: () => done("open"), onerror: () => done("refused") }));
          const loaded = (tag, src) => new Promise((done) => document.body.append(Object.assign(
            document.createElement(tag),
            { src, onload: () => done("loaded"), onerror: () => done("refused") })));
          await read(`${api}/api/v1/jobs`, { method: "POST", body, credentials, mode: "no-cors" });
          await read(`${other}count`, { method: "POST", credentials, mode: "no-cors" });
          return Promise.all([
            read(`${api}/api/v1/me`, { credentials }),
            read(`${api}/api/v1/jobs`, { method: "POST", body, credentials, headers }),
            read(other, { credentials }),
            loaded("script", `${other}script.js`),
            ...[`${api}/live`, `${api}/api/v1/jobs/${job}/tunnel`, `${other}socket`].map(socket),
            navigator.serviceWorker.register("/script.js").then(() => "installed", () => "refused"),
            socket(`${location.origin}/socket`),
            loaded("script", "/script.js"),
          ]);
        }""",
        [lab.url, other, job],
    )
    assert tried == [*["refused"] * 8, "open", "loaded"]
    assert len(lab.get("/jobs")["items"]) == before and lab.http.post(f"{other}count").text == "1"

    # Its own cookies do come back, and it can't put another login in the place of the visitor's.
    visit.goto(f"{url}meddle")
    seen = visit.evaluate("fetch('/echo', {method: 'POST'}).then(r => r.json())")
    assert sorted(seen["headers"]["cookie"].split("; ")) == ["hidden=2", "shown=1"]
    [login] = [one for one in page.context.cookies() if one["name"].startswith("gpufleet_session")]
    planted = log_in(browser, lab).context.cookies()[0]["value"]
    visit.evaluate("cookie => document.cookie = cookie", f"{login['name']}={planted}; path=/account")
    page.goto("/account")
    expect(page.locator("input[name=password]")).to_be_visible()

    stranger = browser.new_page()
    stranger.goto(f"{url}deep?x=1")
    assert stranger.url.startswith(f"{lab.url}/login?next=/jobs/{job}/open")


def test_a_service_that_dies_comes_back_at_its_address_with_its_files(lab):
    url = ready(lab, job := lab.submit(APP, kind="service"))
    assert lab.http.post(f"{url}count").text == "1"
    assert lab.http.post(f"{url}die").status_code == 502
    assert ready(lab, job, attempt=2) == url and lab.http.post(f"{url}count").text == "2"
    lab.post(f"/jobs/{job}/cancel")
    lab.ended(job)
    assert lab.http.get(url).status_code == 410


def test_one_that_is_never_ready_fails_and_says_why(lab):
    jobs = {
        "It exited before it was ready": lab.submit("true", kind="service", retries=0),
        "nothing of it listens on $PORT": lab.submit(
            "sleep 600", kind="service", retries=0, service={"ready_within": "1s"}
        ),
    }
    for said, job in jobs.items():
        assert (ended := lab.ended(job))["state"] == "failed" and said in ended["detail"]
    unwell = lab.submit(APP, kind="service", service={"ready_path": "/missing"})
    lab.printed(unwell, "(?s)/missing.*/missing")
    assert not lab.job(unwell)["service"]["ready"]


def test_an_idle_session_is_warned_and_ended_but_not_one_that_is_connected_or_at_work(lab, driver):
    driver.show(card(utilization=37))
    lab.add_worker("cedar", "--cpus", 16, env=driver.env)
    limited = {"idle_limit": "11s", "resources": {"node": "cedar"}}
    in_use = [
        lab.submit(None, kind="shell", **limited | {"resources": {"node": "cedar", "gpus": 1}}),
        lab.submit(f"python -c '{WORKING}' & exec {' '.join(APP)}", kind="service", **limited),
        # It is not idle before it is ready.
        connected := lab.submit(f"{gate('go')}; exec {' '.join(APP)}", kind="service", **limited),
    ]
    lab.wait_for(connected, lambda job: job["started_at"])
    with inbox() as hook, stalls.stalled_commands(lab.connection, connected, 1, ["sh", "-c", ": > go; cat"]):
        lab.http.put("/destinations/chat", json={"url": hook.url})
        for job in in_use[1:]:
            ready(lab, job)
        idle = lab.ended(lab.submit(None, kind="shell", idle_limit="12s", notify=["chat"]))
        assert [lab.job(job)["state"] for job in in_use] == ["running"] * 3
        assert (idle["state"], idle["reason"]) == ("succeeded", "expired") and "idle_limit" in idle["detail"]
        assert "unless it is used" in lab.events(idle["id"])
        until(lambda: "unless it is used" in json.dumps(hook.messages))
    driver.show(card(utilization=0))
    Client(lab.url, lab.connection.token).exec(in_use[1], ["touch", "rest"])
    assert [lab.ended(job)["reason"] for job in in_use] == ["expired"] * 3
