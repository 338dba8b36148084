"""Damage to one launch's state, on a host or on the server, stays with that launch."""

import resource
import shutil
import signal

import psutil
import pytest

from tests.support import services
from tests.support.lab import Lab, gate
from tests.support.waiting import alive, until

RECORDS = ("order", "run", "started", "status", "stop", "exit", "nonce", "shipped", "baseline", "delivered")
WAITING = "echo $$ $GPUFLEET_LAUNCH_ID; exec sleep 600"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    timing = {"GPUFLEET_OFFLINE_AFTER": "8s", "GPUFLEET_LEASE": "8s"}
    with Lab(tmp_path_factory.mktemp("lab"), env=timing) as lab:
        lab.add_worker("birch", "--cpus", 64)
        yield lab


def started(lab, **job):
    job_id = lab.submit(WAITING, grace=1, **job)
    pid, launch = lab.printed(job_id, r"(\d+) (\S+)\n").groups()
    return job_id, int(pid), launch


def as_folder(path):
    path.unlink(missing_ok=True)
    path.mkdir()


DAMAGE = {
    "garbage": lambda folder: [(folder / f"{name}.json").write_bytes(b"\xff{") for name in RECORDS],
    "lists": lambda folder: [(folder / f"{name}.json").write_text("[1]") for name in RECORDS],
    "other keys": lambda folder: [(folder / f"{name}.json").write_text('{"a": 1}') for name in RECORDS],
    "wrong values": lambda folder: (folder / "status.json").write_text(
        '{"notices": {}, "stuck": "", "ram_mb": "x"}'
    ),
    "folders": lambda folder: [
        as_folder(folder / name) for name in ("log", *(f"{one}.json" for one in RECORDS))
    ],
    "no lock": lambda folder: as_folder(folder / "supervisor.lock"),
    "deleted": shutil.rmtree,
}


@pytest.mark.parametrize("restart", [False, True])
def test_a_damaged_launch_can_be_stopped_and_its_neighbours_keep_their_leases(lab, tmp_path, restart):
    bystander = lab.submit(gate(tmp_path / "go"), retries=1)
    victims = {name: started(lab) for name in DAMAGE}
    for name, (_, _, launch) in victims.items():
        DAMAGE[name](lab.folder / "birch" / "launches" / launch)
    if restart:
        lab.workers["birch"].kill()
        lab.workers["birch"].start()
    assert lab.run("sleep 9")["state"] == "succeeded"
    for job, _, _ in victims.values():
        lab.post(f"/jobs/{job}/cancel")
    for name, (job, pid, _) in victims.items():
        assert lab.ended(job)["state"] in ("cancelled", "failed") and not alive(pid), name
    (tmp_path / "go").touch()
    assert [attempt["reason"] for attempt in lab.ended(bystander)["attempts"]] == ["completed"]
    until(lambda: not lab.launches_on("birch"))
    lab.post("/nodes/birch/uncordon")


def test_a_launch_whose_log_the_server_cant_store_fails_alone(lab, tmp_path):
    job = lab.submit(f"echo $GPUFLEET_LAUNCH_ID; {gate(tmp_path / 'go')}; echo more")
    as_folder(next(lab.home.glob(f"files/launches/*/{lab.printed(job, r'.+')[0]}.log")))
    (tmp_path / "go").touch()
    assert "server could not store its results" in lab.ended(job)["detail"]
    assert lab.run("true")["state"] == "succeeded"


def test_a_worker_that_lost_its_home_frees_a_card_only_once_its_old_job_is_gone(new_lab):
    lab = new_lab()
    lab.add_worker("birch", "--simulate", "a100:81920")
    job = lab.submit(f"trap '' TERM; {WAITING}", resources={"gpus": 1})
    pid = lab.printed(job, r"\d+")[0]
    after = lab.submit(f"! grep -s 'State:.[RS]' /proc/{pid}/status", resources={"gpus": 1})
    lab.workers["birch"].kill(signal.SIGTERM)
    shutil.rmtree(lab.folder / "birch")
    lab.cli("nodes", "revoke", "birch")
    (lab.folder / "birch.log").unlink()
    lab.add_worker("birch", "--simulate", "a100:81920")
    assert lab.ended(after)["state"] == "succeeded" and lab.job(job)["reason"] == "supervisor_lost"


def test_a_worker_that_runs_out_of_descriptors_goes_on_and_still_stops_when_asked(tmp_path):
    with services.stack() as stack, Lab(tmp_path, env=stack.env, command="server") as lab:
        worker = lab.add_worker("birch")
        assert lab.run("true")["state"] == "succeeded"
        process = psutil.Process(worker.popen.pid)
        _, most = process.rlimit(resource.RLIMIT_NOFILE)
        process.rlimit(resource.RLIMIT_NOFILE, (3, most))
        job = lab.submit("echo kept > result")
        until(lambda: "Can't take up launch" in worker.output or "Too many open files" in worker.output)
        stack.broker.kill()
        stack.broker.start()
        until(lambda: "message queue has failed" in worker.output or "Cannot connect" in worker.output)
        process.rlimit(resource.RLIMIT_NOFILE, (most, most))
        assert lab.ended(job)["state"] == "succeeded" and lab.files(job) == {"workdir/result": b"kept\n"}
        until(lambda: not lab.launches_on("birch"))
        assert worker.kill(signal.SIGTERM) == 0
