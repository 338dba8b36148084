"""`gpufleet server`: its processes, its failover, and what a node may do in Redis."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import psycopg
import pytest
import redis

from tests.e2e.test_server import cookie, live, tls_options
from tests.support import services
from tests.support.lab import Lab, Process, free_port
from tests.support.waiting import alive, until

CHECKOUT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def stack():
    with services.stack() as started:
        yield started


@pytest.fixture(scope="module")
def lab(stack, tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab"), env=stack.env, command="server") as started:
        started.add_worker("birch")
        yield started


def logged(*servers):
    lines = [line for server in servers for line in server.output.splitlines() if line.startswith("{")]
    return sorted(map(json.loads, lines), key=lambda line: line["time"])


def leaders(*servers):
    return [line["pid"] for line in logged(*servers) if line.get("event") == "planning"]


def readiness(lab):
    answer = httpx2.get(f"{lab.url}/readyz", trust_env=False, timeout=30)
    return answer.status_code, answer.json()["status"]


def test_a_request_is_logged_as_json_by_its_route(lab):
    cookie(lab)
    [line] = until(lambda: [one for one in logged(lab.server) if one.get("route") == "/api/v1/login-links"])
    assert (line["method"], line["status"], line["user"]) == ("POST", 201, "admin")
    assert "gfl_" not in json.dumps(logged(lab.server))


def test_a_page_hears_of_what_another_process_did(lab):
    with live(lab, cookie(lab)) as changes:
        job = lab.submit("true")
        until(lambda: f"job.{job}" in changes.recv(30))


def test_a_nodes_login_reaches_its_own_queue_alone_and_goes_with_its_credential(lab, stack):
    def join(name):
        credential, reading = name * 32, {"cpus": 0.1, "cards": []}
        joining = {"Authorization": f"Bearer {lab.post('/join-tokens')['token']}"}
        lab.http.post(
            "/worker/enrol", headers=joining, json={"protocol": 2, "name": name, "credential": credential}
        )
        headers = {"Authorization": f"Bearer {credential}", "X-Gpufleet-Machine": name}
        return lab.http.post(
            "/worker/sync", headers=headers, json={"protocol": 2, "reading": reading, "launches": []}
        ).json()

    mine, other = join("x"), join("y")
    admin, node = redis.from_url(stack.broker.url), redis.from_url(mine["broker_url"])
    assert stack.broker.url.split("@")[0].rpartition(":")[2] not in mine["broker_url"]
    admin.lpush(mine["queue"], "for x")
    admin.lpush(other["queue"], "for y")
    assert node.brpop([mine["queue"]], 1)[1] == b"for x"
    refused = [("BRPOP", other["queue"], 1), ("LPUSH", other["queue"], "x"), ("LPUSH", mine["queue"], "x")]
    for command in (*refused, ("KEYS", "*"), ("PUBLISH", "a", "b"), ("FLUSHALL",), ("ACL", "LIST")):
        with pytest.raises(redis.exceptions.NoPermissionError):
            node.execute_command(*command)

    def may_log_in(hello):
        try:
            return redis.from_url(hello["broker_url"]).ping()
        except redis.ConnectionError:  # Redis refuses the login, or drops it as it deletes the user.
            return False

    lab.post("/nodes/x/revoke")
    until(lambda: not may_log_in(mine))
    stack.broker.kill()
    stack.broker.start()
    until(lambda: may_log_in(other))
    assert not may_log_in(mine)


def test_readiness_follows_the_database_and_the_broker_and_liveness_does_not(lab, stack):
    until(lambda: readiness(lab) == (200, "ok"))
    stack.broker.kill()
    assert readiness(lab) == (200, "degraded")
    stack.database.kill()
    assert readiness(lab) == (503, "unavailable")
    assert httpx2.get(f"{lab.url}/healthz", trust_env=False).status_code == 200
    stack.database.start()
    stack.broker.start()
    until(lambda: readiness(lab) == (200, "ok"))


def test_a_process_that_dies_is_replaced(lab):
    parent = psutil.Process(lab.server.popen.pid)
    before = parent.children()
    for child in before:
        child.kill()
    until(lambda: len(set(parent.children()) - set(before)) == len(before) == 7)
    assert lab.run("echo again")["log"] == "again\n"


def test_one_of_two_servers_plans_and_the_other_takes_over_when_it_freezes_or_dies(lab, stack):
    argv = [*lab.server.argv[:-1], free_port()]
    second = Process(
        argv, lab.server.env | {"XDG_CONFIG_HOME": str(lab.folder / "second")}, lab.folder / "second.log"
    )
    try:
        until(lambda: "gpufleet is up" in second.output)
        assert lab.run("true")["state"] == "succeeded" and leaders(second) == []
        frozen = leaders(lab.server)[-1]
        os.kill(frozen, signal.SIGSTOP)
        assert lab.run("true")["state"] == "succeeded"
        [successor] = leaders(second)
        os.kill(frozen, signal.SIGCONT)
        until(
            lambda: (
                [line["pid"] for line in logged(lab.server) if line.get("event") == "stopped planning"][-1:]
                == [frozen]
            )
        )
    finally:
        second.kill()
    until(lambda: not alive(successor))
    assert len(lab.run("true")["attempts"]) == 1
    assert leaders(lab.server, second)[-1] == frozen
    with psycopg.connect(stack.database.url) as session:
        assert session.execute("SELECT max(number) FROM jobs_attempt").fetchone() == (1,)


def test_a_server_with_another_home_or_without_its_settings_says_what_to_do(lab, stack, tmp_path):
    start = ["server", "--home", tmp_path, "--port", free_port()]
    assert "Give both the same --home" in lab.cli(*start, env=stack.env, check=False).stderr
    assert "Set GPUFLEET_DATABASE_URL=" in lab.cli(*start, check=False).stderr


def test_with_a_long_queue_other_processes_answer_previews_and_the_reads_of_the_whole_fleet(lab):
    for _ in range(5):
        lab.post(
            "/sweeps",
            command="echo {n}",
            sweep={"n": list(range(820))},
            resources={"gpus": 1},
            wait_for_hardware=True,
        )
    lab.server.kill()  # The queue is counted at the start, and then seldom.
    lab.start_server_again()
    assert lab.post("/jobs/preview", command="true")["placement"]["nodes"] == ["birch"]
    with httpx2.Client(base_url=lab.url, headers={"Cookie": cookie(lab)}, trust_env=False) as visitor:
        assert all("4100 queued" in visitor.get("/").text for _ in range(3))
        assert "No job matches" in visitor.get("/jobs", params={"q": "é & ?"}).text
    assert httpx2.get(lab.url, trust_env=False).status_code == 302
    answered_by = {line.get("route"): line["pid"] for line in logged(lab.server)}
    assert len({answered_by[route] for route in ("/", "/api/v1/jobs/preview", "/api/v1/sweeps")}) == 3


def test_behind_a_tls_proxy_djangos_deployment_checks_are_clean(lab):
    def check(**env):
        argv = [sys.executable, CHECKOUT / "manage.py", "check", "--deploy", "--fail-level", "WARNING"]
        env |= {**lab.server.env, "GPUFLEET_HOME": str(lab.home)}
        return subprocess.run(argv, env=env, capture_output=True).returncode

    assert (check(GPUFLEET_PUBLIC_URL="https://fleet.example.org"), check()) == (0, 1)


def test_overviews_and_heartbeats_have_processes_of_their_own_that_may_die(tmp_path):
    public = {"GPUFLEET_PUBLIC_URL": "https://lab.example"}
    with (
        services.stack() as stack,
        Lab(tmp_path, *tls_options(tmp_path), env=stack.env | public, command="server") as lab,
    ):
        joining = {"Authorization": f"Bearer {lab.post('/join-tokens')['token']}"}
        node = {"protocol": 2, "name": "node-0", "credential": "0" * 32}
        lab.http.post("/worker/enrol", headers=joining, json=node).raise_for_status()
        lab.http.get(lab.printed_link.replace("https://lab.example", lab.url))
        children = sorted(psutil.Process(lab.server.popen.pid).children(), key=lambda child: child.pid)
        heartbeats, overviews = children[2:4]

        def report(problem):
            sync = {"protocol": 2, "reading": {"cpus": 1, "cards": [], "problem": problem}, "launches": []}
            headers = {"Authorization": f"Bearer {node['credential']}", "X-Gpufleet-Machine": "one"}
            lab.http.post("/worker/sync", headers=headers, json=sync).raise_for_status()
            assert problem in lab.http.get(f"{lab.url}/").text

        report("First trouble")
        until(
            lambda: (
                {"route": "/", "pid": overviews.pid}
                in [{key: line.get(key) for key in ("route", "pid")} for line in logged(lab.server)]
            )
        )
        assert [line["pid"] for line in logged(lab.server) if "First trouble" in line["message"]] == [
            heartbeats.pid
        ]
        heartbeats.kill(), overviews.kill()
        report("Second trouble")
