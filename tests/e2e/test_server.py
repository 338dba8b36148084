"""What only the real server shows: TLS, sockets and limits on bodies."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.programs import program
from tests.support.waiting import until


def cookie(lab):
    with httpx2.Client(trust_env=False) as visitor:
        visitor.get(lab.post("/login-links")["url"])
        return "; ".join(f"{name}={value}" for name, value in visitor.cookies.items())


def live(lab, cookie, origin=None):
    url = lab.url.replace("http", "ws") + "/live"
    return connect(url, origin=origin or lab.url, additional_headers={"Cookie": cookie}, proxy=None)


def test_the_printed_link_logs_in_once(server):
    def landing():
        with httpx2.Client(follow_redirects=True, trust_env=False) as visitor:
            return visitor.get(server.printed_link).url.path

    assert [landing(), landing()] == ["/", "/login"]


def test_it_listens_on_loopback_alone(server):
    listening = [c for c in psutil.Process(server.server.popen.pid).net_connections() if c.status == "LISTEN"]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}


def test_a_socket_needs_a_login_and_our_own_origin(server):
    for refused in ({"cookie": ""}, {"cookie": cookie(server), "origin": "http://elsewhere.example"}):
        with pytest.raises(InvalidStatus, match="403"), live(server, **refused):
            pass
    with live(server, cookie(server)) as changes:
        job = server.submit("true", wait_for_hardware=True)
        until(lambda: f"job.{job}" in changes.recv(30))


@pytest.mark.parametrize("chunked", [False, True])
def test_an_oversized_job_is_refused_and_stores_nothing(server, chunked):
    before = server.get("/jobs")["items"]
    body = b'{"command": "true", "name": "%s"}' % (b"x" * 3 * 2**20)
    answer = server.http.post("/jobs", content=iter([body]) if chunked else body)
    assert answer.status_code == 413
    assert answer.json()["detail"].startswith("body: is over 1 MiB")
    assert [job["id"] for job in server.get("/jobs")["items"]] == [job["id"] for job in before]


def test_an_upload_past_the_limit_is_refused_before_it_is_sent(server):
    host, port = server.url.removeprefix("http://").split(":")
    with socket.create_connection((host, int(port)), timeout=30) as raw:
        head = f"Host: {host}\r\nAuthorization: Bearer {server.connection.token}\r\nContent-Length: {2**40}"
        raw.sendall(f"POST /api/v1/uploads HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert raw.recv(100).startswith(b"HTTP/1.1 413")


def test_100_viewers_come_and_go_leaving_nothing_behind(server):
    server.add_worker("birch")
    job = server.submit("while :; do seq 100; sleep 0.1; done", resources={"node": "birch"})
    server.printed(job, "100")
    process, login = psutil.Process(server.server.popen.pid), cookie(server)

    def view_and_leave():
        with contextlib.ExitStack() as viewers:
            for _ in range(100):
                viewers.enter_context(live(server, login))
                reader = http.client.HTTPConnection(server.url.removeprefix("http://"))
                viewers.callback(reader.close)
                reader.request("GET", f"/api/v1/jobs/{job}/logs", headers={"Cookie": login})
                assert reader.getresponse().read().startswith(b"1\n")
            assert len(process.net_connections()) > connections + 190
            seen = server.node("birch")["last_seen_at"]
            until(lambda: server.node("birch")["last_seen_at"] != seen)
        until(lambda: len(process.net_connections()) <= connections + 2)

    connections = len(process.net_connections())
    view_and_leave()
    warm = process.memory_info().rss
    view_and_leave()
    assert process.memory_info().rss < warm + 20 * 2**20
    server.post(f"/jobs/{job}/cancel")


def test_a_second_server_on_the_same_home_or_port_says_what_to_do(server, tmp_path):
    assert "give another --home" in server.cli("up", "--home", server.home, check=False).stderr
    port = server.url.rpartition(":")[2]
    assert "give another --port" in server.cli("up", "--home", tmp_path, "--port", port, check=False).stderr


def tls_options(folder):
    cert, key = folder / "cert.pem", folder / "key.pem"
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=lab.example"
    subprocess.run(
        [program("openssl", "openssl"), *request.split(), "-keyout", key, "-out", cert], check=True
    )
    return "--tls-cert", cert, "--tls-key", key


def test_with_tls_the_cli_and_the_workers_use_it(new_lab, tmp_path):
    lab = new_lab(*tls_options(tmp_path), worker=True)
    assert lab.url.startswith("https://")
    assert lab.cli("run", "--wait", "--", "echo", "over TLS").stdout == "over TLS\n"
    untrusting = lab.cli("login", lab.url, "--token", lab.connection.token, check=False)
    assert "--ca-cert" in untrusting.stderr


def test_manage_py_works_as_in_any_django_project(tmp_path):
    env = os.environ | {"GPUFLEET_HOME": str(tmp_path), "DJANGO_SUPERUSER_PASSWORD": "a long phrase"}
    env.pop("DJANGO_SETTINGS_MODULE", None)
    manage = [sys.executable, Path(__file__).parents[2] / "manage.py"]
    for words in ("migrate", "createsuperuser --noinput --username ann --email ann@lab.example"):
        subprocess.run([*manage, *words.split()], env=env, check=True, capture_output=True)
    assert b'"ann"' in subprocess.check_output([*manage, "dumpdata", "accounts.user"], env=env)
