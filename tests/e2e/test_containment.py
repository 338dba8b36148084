"""Jobs stay inside their share, with cgroups and without."""

import os
import re
import signal
import sys

import pytest

from tests.support.lab import gate
from tests.support.waiting import alive, until

ESCAPES = """
import os, signal, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
for way in ("child", "session", "daemon", "bare"):
    if os.fork() == 0:
        if way != "child":
            os.setsid()
        if way in ("daemon", "bare") and os.fork():
            os._exit(0)
        os.write(1, f"pid {os.getpid()}\\n".encode())
        if way == "bare":
            os.closerange(0, 100)
            os.execve("/bin/sleep", ["sleep", "600"], {})
        time.sleep(600)
os.write(1, f"pid {os.getpid()}\\n".encode())
time.sleep(600)
"""
SAVES_WITH_ITS_LOADER = """
import os, signal, subprocess, time
loader = subprocess.Popen(["sleep", "600"])
def save(*_):
    time.sleep(0.5)
    print("loader alive:", loader.poll() is None, "grace:", os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"])
    os._exit(0)
signal.signal(signal.SIGTERM, save)
print("pid", loader.pid)
time.sleep(600)
"""
BURNS_HALF_A_SECOND = """
import time
began, spent = time.monotonic(), time.process_time()
while time.process_time() < spent + 0.5:
    pass
print(time.monotonic() - began)
"""


@pytest.fixture(scope="module", params=["cgroups", "no-cgroups"])
def on(server, request):
    """The resources that pin a job to a worker of each kind."""
    if request.param not in server.workers:
        server.add_worker(request.param, f"--{request.param}", "--cpus", 4, "--log-cap", "1MiB")
    enforcement = server.node(request.param)["enforcement"]
    if request.param == "cgroups" and enforcement == "watching":
        pytest.skip("the kernel gives this account no cgroups to divide")
    assert enforcement.startswith("cgroup" if request.param == "cgroups" else "watching")
    return lambda **resources: {"resources": {"node": request.param, **resources}}


def python(code):
    return [sys.executable, "-c", code]


def test_a_job_over_its_ram_is_stopped_with_that_reason_and_its_neighbour_finishes(server, on, tmp_path):
    neighbour = server.submit(f"echo started; {gate(tmp_path / 'go')}", **on(ram="64MiB"))
    server.printed(neighbour, "started")
    hog = server.run(python("import time; held = b'x' * 400 * 2**20; time.sleep(600)"), **on(ram="100MiB"))
    assert (hog["state"], hog["reason"]) == ("failed", "host_out_of_memory")
    assert "100 MiB" in hog["detail"]
    (tmp_path / "go").touch()
    assert server.ended(neighbour)["state"] == "succeeded"


def test_a_cancelled_job_leaves_no_process_however_it_forked(server, on):
    job = server.submit(python(ESCAPES), grace="0.5s", **on())
    pids = re.findall(r"\d+", server.printed(job, r"(pid \d+\n){5}")[0])
    server.cli("cancel", job)
    assert server.ended(job)["state"] == "cancelled"
    assert [pid for pid in pids if alive(int(pid))] == []


def test_a_job_that_exits_takes_its_daemons_along(server, on):
    job = server.run("setsid sleep 600 & echo $!", **on())
    assert job["state"] == "succeeded"
    assert not alive(int(job["log"]))


def test_only_the_main_process_is_asked_to_stop_so_that_it_can_save(server, on):
    job = server.submit(python(SAVES_WITH_ITS_LOADER), grace="45s", **on())
    loader = int(server.printed(job, r"pid (\d+)\n")[1])
    server.post(f"/jobs/{job}/cancel")
    server.ended(job)
    assert server.log(job).endswith(b"loader alive: True grace: 45\n")
    assert not alive(loader)


def test_thread_counts_follow_the_cpus_granted(server, on):
    assert server.run("echo $OMP_NUM_THREADS $MKL_NUM_THREADS", **on(cpus=3))["log"] == "3 3\n"


@pytest.mark.parametrize("on", ["cgroups"], indirect=True)
def test_a_cgroup_holds_a_job_to_its_cpus(server, on):
    job = server.run(python(BURNS_HALF_A_SECOND), **on(cpus=0.25))
    assert float(job["log"]) > 1.5


@pytest.mark.parametrize("limit", ["time_limit", "silence_limit"])
def test_a_limit_in_time_stops_the_job_with_that_reason(server, on, limit):
    assert server.run("echo hello; sleep 600", **{limit: "0.5s"}, **on())["reason"] == limit


def test_peak_ram_is_recorded(server, on):
    job = server.submit(python("import time; held = b'x' * 150 * 2**20; time.sleep(600)"), **on())
    until(lambda: any((a["peak_ram_mb"] or 0) >= 150 for a in server.job(job)["attempts"]))
    server.post(f"/jobs/{job}/cancel")
    assert 150 <= server.ended(job)["attempts"][0]["peak_ram_mb"] < 200


def test_a_job_that_prints_without_end_keeps_head_and_tail_within_the_cap(server, on):
    job = server.run("echo first; yes | head -c 50000000; echo last", **on())
    assert job["state"] == "succeeded"
    assert (job["log"][:6], job["log"][-5:], len(job["log"])) == ("first\n", "last\n", 2**20)
    assert "The log hit its cap" in server.events(job["id"])


def test_a_job_dies_with_its_supervisor_and_says_so(server, on):
    job = server.submit('setsid sleep 600 & echo "pids $PPID $!"; wait', **on())
    supervisor, daemon = map(int, server.printed(job, r"pids (\d+) (\d+)\n").groups())
    os.kill(supervisor, signal.SIGKILL)
    assert server.ended(job)["reason"] == "supervisor_lost"
    until(lambda: not alive(daemon))
