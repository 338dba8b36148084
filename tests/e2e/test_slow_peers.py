"""Clients that stall, flood or send nonsense cost only themselves."""

import contextlib
import hashlib
import json
import os
import re
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from gpufleet import Client
from tests.support import services, stalls
from tests.support.lab import Lab, gate
from tests.support.waiting import until
from worker.supervisor.processes import boot_id

RESULT = "echo done > $GPUFLEET_OUTPUT_DIR/result"


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch")
    return server


def connections_of(lab, clients):
    ports = {client.getsockname()[1] for client in clients}
    return [
        one
        for one in psutil.net_connections()
        if one.raddr and one.raddr.port in ports and one.pid and lab.url.endswith(f":{one.laddr.port}")
    ]


@pytest.mark.parametrize("command", ["up", "server"])
def test_stalled_downloads_and_silent_uploads_hold_nobody_up_and_time_out(tmp_path, command):
    with contextlib.ExitStack() as exits:
        env = exits.enter_context(services.stack()).env if command == "server" else {}
        lab = exits.enter_context(Lab(tmp_path, env=env | {"GPUFLEET_STALL_TIMEOUT": "12s"}, command=command))
        lab.add_worker("birch")
        large = lab.run("head -c 20000000 /dev/zero | tee large")["id"]
        lab.printed(lab.submit("echo $GPUFLEET_LAUNCH_ID; sleep 600"), "-")
        launch, home = lab.log(large + 1).decode().strip(), (lab.folder / "birch").stat()
        machine = f"X-Gpufleet-Machine: {boot_id()}:{home.st_dev}:{home.st_ino}\r\n"
        credential = json.loads((lab.folder / "birch" / "credential.json").read_text())["token"]
        lab.add_worker("cedar")
        began_s, clients = time.monotonic(), [stalls.connect(lab, text, exits) for text in (b"", b"GET / HT")]
        for path in ("artifacts/workdir/large", "artifacts.zip", "logs"):
            clients += exits.enter_context(stalls.stalled_downloads(lab, f"/jobs/{large}/{path}", 30))
        to_launch = f"/worker/launches/{launch}/files/output/a"
        clients += exits.enter_context(stalls.dead_uploads(lab, 40))
        clients += exits.enter_context(stalls.dead_uploads(lab, 40, to_launch, credential, machine))
        clients += exits.enter_context(stalls.dead_uploads(lab, 10, "/secrets/A"))

        job = lab.run(
            f"{RESULT}; head -c 5000000 /dev/urandom > $GPUFLEET_OUTPUT_DIR/more", resources={"node": "cedar"}
        )
        assert (
            lab.files(job["id"])["result"] == b"done\n" and lab.http.post("/uploads", content=b"1").is_success
        )
        assert len(connections_of(lab, clients)) == len(clients) or time.monotonic() > began_s + 12
        until(lambda: not connections_of(lab, clients))
        assert clients[-1].recv(100).startswith(b"HTTP/1.1 408") and clients[-11].recv(100).startswith(
            b"HTTP/1.1 408"
        )
        assert "Traceback" not in lab.server.output


def test_readyz_and_the_fleet_page_tell_of_a_stuck_pool(new_lab):
    lab = new_lab()
    with httpx2.Client(base_url=lab.url, trust_env=False) as browser, ThreadPoolExecutor(30) as pool:
        browser.get(lab.printed_link)
        with contextlib.closing(sqlite3.connect(lab.home / "gpufleet.sqlite3")) as database:
            database.execute("BEGIN IMMEDIATE")
            waiting = [pool.submit(lab.submit, "true", wait_for_hardware=True) for _ in range(30)]
            until(lambda: browser.get("/readyz").status_code == 503)
            assert browser.get("/readyz").json()["threads"] is False
            until(lambda: "waiting for over 10 s for a thread" in browser.get("/").text)
        assert len({one.result() for one in waiting}) == 30
        assert browser.get("/readyz").status_code == 200


def test_parallel_uploads_of_one_file_all_succeed_at_the_first_try(lab, tmp_path):
    for size in (300_000, 6_000_000):
        data = os.urandom(size)
        whole = {"sha256": hashlib.sha256(data).hexdigest(), "size": size}
        with ThreadPoolExecutor(24) as pool:
            puts = [
                pool.submit(lab.http.put, "/uploads/resumable", params=whole, content=data) for _ in range(24)
            ]
        assert {one.result().status_code for one in puts} == {201}
        assert next(lab.home.glob(f"files/blobs/*/{whole['sha256']}")).read_bytes() == data
    (tmp_path / "data").write_bytes(os.urandom(5_000_000))
    with Client(lab.url, lab.connection.token) as client, ThreadPoolExecutor(24) as pool:
        jobs = list(pool.map(client.submit, [{"command": "test -s data", "code": str(tmp_path)}] * 24))
    assert {lab.ended(job.id)["state"] for job in jobs} == {"succeeded"}
    assert "Traceback" not in lab.server.output and not any(lab.home.glob("files/incoming/*"))


def test_nested_aliases_are_refused_by_the_cli_the_form_and_the_import(lab, tmp_path):
    levels = [f"l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 10)}]" for n in range(1, 30)]
    (tmp_path / "job.yaml").write_text(text := "\n".join(["l0: &l0 [x]", *levels, "sweep: {a: *l29}"]))
    assert (
        "aliases (*name) expand to over 1 MiB" in lab.cli("submit", tmp_path / "job.yaml", check=False).stderr
    )
    assert "aliases (*name)" in lab.cli("nodes", "import", tmp_path / "job.yaml", check=False).stderr
    with httpx2.Client(base_url=lab.url, trust_env=False, follow_redirects=True) as browser:
        browser.get(lab.post("/login-links")["url"])
        token = re.findall(r'name="csrfmiddlewaretoken" value="(.*?)"', browser.get("/submit").text)[0]
        form = {"kind": "file", "file": text, "csrfmiddlewaretoken": token}
        assert "aliases (*name)" in browser.post("/submit", data=form).text


@pytest.mark.parametrize(
    ("value", "says"),
    [
        (r'"a\u0000"', "NUL"),
        (r'"\ud800"', "broken"),
        ("[" * 400 + "]" * 400, "nested"),
        (r'{"\u0000": 1}', "NUL"),
    ],
    ids=["nul", "surrogate", "deep", "key"],
)
def test_a_sweep_value_that_cant_be_stored_is_refused(lab, value, says):
    body = '{"command": "echo {a}", "sweep": {"a": [1, %s]}}' % value  # noqa: UP031
    for route in ("/sweeps", "/jobs/preview"):
        answer = lab.http.post(route, content=body, headers={"Content-Type": "application/json"})
        assert answer.status_code == 422 and says in answer.json()["detail"]


def test_metrics_that_are_rewritten_are_kept_and_lines_that_are_left_out_are_named(lab, tmp_path):
    steps = [
        f"""printf '{{"step": {n}}}' > $GPUFLEET_METRICS_FILE; {gate(tmp_path / str(n))}""" for n in (1, 2)
    ]
    job = lab.submit("; ".join([*steps, """echo '{"step": 3}' > $GPUFLEET_METRICS_FILE"""]))
    for step in (1, 2):
        until(
            lambda step=step: any(
                b'"step": %d' % step in one.read_bytes() for one in lab.home.glob("files/*/*/*.metrics")
            )
        )
        (tmp_path / str(step)).touch()
    lab.ended(job)
    assert lab.get(f"/jobs/{job}/metrics")["items"] == [{"step": 1}, {"step": 2}, {"step": 3}]
    assert "wrote its metrics file anew" in lab.events(job)
    job = lab.run("""printf '{"a": "%70000s"}\\nloss=1\\n{"b": 1}\\n' x >> $GPUFLEET_METRICS_FILE""")["id"]
    assert lab.get(f"/jobs/{job}/metrics")["items"] == [{"b": 1}]
    assert "over 64 KiB" in lab.events(job) and "no JSON object" in lab.events(job)


def test_a_chart_refresh_reads_only_the_new_metrics(lab, tmp_path):
    lines = """seq {} | sed 's/.*/{{"step": &, "loss": 1}}/' >> $GPUFLEET_METRICS_FILE"""
    rare = """echo '{"step": 1200001, "val": 2}' >> $GPUFLEET_METRICS_FILE"""
    job = lab.submit(f"{lines.format(1200000)}; {gate(tmp_path / 'go')}; {rare}")
    server = psutil.Process(lab.server.popen.pid)
    with httpx2.Client(base_url=lab.url, trust_env=False, timeout=60) as browser:
        browser.get(lab.post("/login-links")["url"])

        def chart():
            return browser.get("/curves", params={"jobs": job}).json()["series"]

        until(lambda: chart().get("loss", {}).get(str(job), [[]])[-1] == [1200000, 1])
        (tmp_path / "go").touch()
        lab.ended(job)
        before, series = server.io_counters().read_chars, chart()
        assert server.io_counters().read_chars - before < 2**20
    assert series["val"][str(job)] == [[1200001, 2]] and 200 < len(series["loss"][str(job)]) <= 400
