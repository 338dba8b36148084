"""Frozen code, environments, secrets and data sets, on a real worker."""

import base64
import contextlib
import json
import re
import sqlite3
import subprocess
import sys

import httpx2
import pytest

from gpufleet import Client
from tests.support.lab import gate
from tests.support.programs import program
from tests.support.waiting import until
from tests.support.wheels import write_wheel

SECRET = "s3cret-of-the-lab"
TRAIN = """
import os, sys, time, gpufleet, labkit
secret, n = os.environ["API_KEY"], int(sys.argv[1])
print("frozen", labkit.NAME, sys.prefix, len(secret))
for stream in (1, 2):
    os.write(stream, secret[:5].encode()); time.sleep(0.05); os.write(stream, secret[5:].encode() + b"\\n")
gpufleet.report(accuracy=1 - abs(n - 4) / 10)
open(os.environ["GPUFLEET_OUTPUT_DIR"] + "/result", "w").write(str(n * n))
if n == 6:
    raise ValueError(secret)
"""


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch", "--cpus", 4)
    return server


@pytest.fixture
def client(lab):
    with Client(lab.url, lab.connection.token) as opened:
        yield opened


def all_that_can_be_read(lab, sweep):
    """Every GET route and every page; the database's dump; and every file of the server and the worker."""
    places = {"sweep_id": sweep["id"], "name": "birch", "path": "result", "adapter_id": 1}
    routes = [path for path, methods in lab.get("/openapi.json")["paths"].items() if "get" in methods]
    pages = [
        "/",
        "/jobs",
        "/jobs/{job_id}",
        "/jobs/{job_id}/files",
        "/sweeps/{sweep_id}",
        "/submit?job={job_id}",
    ]
    pages += ["/account", "/audit", "/admin/vault/secret/1/change/", "/api/v1/jobs/{job_id}/logs?setup=true"]
    with httpx2.Client(base_url=lab.url, trust_env=False) as browser:
        browser.get(lab.post("/login-links")["url"])
        for path in {one.format(job_id=job, **places) for one in routes + pages for job in sweep["job_ids"]}:
            yield path, browser.get(path).content
    with contextlib.closing(sqlite3.connect(lab.home / "gpufleet.sqlite3")) as database:
        yield "the dump", "".join(database.iterdump()).encode()
    for path in lab.folder.rglob("*"):
        with contextlib.suppress(OSError):
            yield path, path.read_bytes() if "environments" not in path.parts else b""


def test_a_sweep_of_six_runs_its_frozen_code_in_one_build_and_its_secret_shows_nowhere(lab, client, tmp_path):
    code, git = (
        tmp_path / "code",
        [program("git", "git"), "-c", "user.name=t", "-c", "user.email=t@lab.example"],
    )
    code.mkdir()
    write_wheel(code)
    (code / "requirements.txt").write_text("--no-index\n./labkit-1-py3-none-any.whl\n")
    for words in ("init", "add .", "commit -m first"):
        subprocess.run([*git, *words.split()], cwd=code, check=True, capture_output=True)
    (code / "train.py").write_text(TRAIN)
    client.set_secret("API_KEY", SECRET)
    first = lab.submit(gate(tmp_path / "edited"))
    job = {
        "command": "python train.py {n}",
        "code": "code",
        "environment": "requirements.txt",
        "after": [first],
    }
    job |= {"secrets": ["API_KEY"], "sweep": {"n": [1, 2, 3, 4, 5, 6]}, "max_parallel": 3}
    (tmp_path / "job.json").write_text(json.dumps(job))
    sweep = lab.cli_json("submit", tmp_path / "job.json")
    (code / "train.py").write_text("print('edited')")
    (code / "requirements.txt").write_text("no-such-package")
    (tmp_path / "edited").touch()

    jobs = [client.wait(one, timeout_s=180) for one in sweep["job_ids"]]
    assert [one.state for one in jobs] == ["succeeded"] * 5 + ["failed"], client.log(jobs[0].id, setup=True)
    logs = [client.log(one.id).decode() for one in jobs]
    [prefix] = {re.match(rf"frozen labkit (\S+) {len(SECRET)}\n\*\*\*\n\*\*\*\n", log)[1] for log in logs}
    assert [b"Building environment" in client.log(one.id, setup=True) for one in jobs].count(True) == 1
    assert [str(path.parent) for path in lab.folder.glob("birch/environments/*/*/ready")] == [prefix]
    assert [client.download(one.id, tmp_path / "out")[0].read_text() for one in jobs[:3]] == ["1", "4", "9"]
    assert client.sweep(sweep["id"]).leaderboard[0].params == {"n": 4}
    assert jobs[5].detail.endswith("ValueError: ***")
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], cwd=code, text=True).strip()
    assert {(one.spec["git"]["commit"], one.spec["git"]["dirty"]) for one in jobs} == {(commit, True)}
    assert len({one.spec["code"] for one in jobs}) == 1
    assert lab.run('echo "[$API_KEY]"')["log"] == "[]\n"

    running = lab.submit(f"echo $API_KEY; {gate(tmp_path / 'read')}", secrets=["API_KEY"])
    lab.printed(running, r"\*\*\*")
    forms = (SECRET.encode(), base64.b64encode(SECRET.encode())[:-4])
    read = list(all_that_can_be_read(lab, sweep))
    (tmp_path / "read").touch()
    assert len(read) > 100 and [where for where, data in read if any(form in data for form in forms)] == []


def test_a_build_that_fails_says_why_and_one_that_is_cancelled_leaves_nothing_to_use(lab, client, tmp_path):
    (tmp_path / "requirements.txt").write_text("--no-index\nno-such-package\n")
    job = {"command": "true", "code": str(tmp_path), "environment": "requirements.txt"}
    cancelled = client.submit(job).id
    until(lambda: b"Building" in client.log(cancelled, setup=True))
    assert client.cancel(cancelled).attempts[0].setting_up
    assert client.wait(cancelled, 60).state == "cancelled"
    failed = client.wait(client.submit(job).id, 180)
    assert failed.reason == "setup_failed" and "no-such-package" in failed.detail
    assert "no-such-package" in lab.cli("status", failed.id).stdout.partition("Its last lines")[2]


def test_a_venv_on_the_host_and_a_data_sets_path_reach_the_job(lab, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (data := tmp_path / "my data; $(id)").mkdir()
    lab.cli("datasets", "set", "my-scans", f"birch={data}")
    show = 'python -c "import sys; print(sys.prefix)"; ls -d {data.my-scans} "$GPUFLEET_DATA_MY_SCANS"'
    run = ["run", "--wait", "--dataset", "my-scans", "--environment", tmp_path / "venv", "--", show]
    assert lab.cli(*run).stdout.splitlines() == [str(tmp_path / "venv"), str(data), str(data)]
    data.rmdir()
    assert "The data set my-scans is not at" in lab.cli(*run, check=False).stderr
