"""The first five promises of docs/architecture.md, each against real kills."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

from tests.support import services
from tests.support.lab import gate
from tests.support.programs import needs_root
from tests.support.waiting import alive, until

QUICK_SILENCE = {"GPUFLEET_OFFLINE_AFTER": "2s", "GPUFLEET_LEASE": "3s", "GPUFLEET_SYNC_INTERVAL": "0.3s"}
WHOLE_LOG = "".join(f"{number}\n" for number in range(1, 40001)).encode()


@pytest.fixture
def production():
    with services.stack() as stack:
        yield stack


def start_half_done_job(lab, folder):
    """It prints the rest of its log and exits 7 once `finish_unobserved` lets it."""
    script = f"echo $$ >> {folder}/starts; seq 20000; {gate(folder / 'go')}; seq 20001 40000; exit 7"
    job = lab.submit(script)
    lab.printed(job, "20000\n")
    return job


def finish_unobserved(folder):
    pid = int((folder / "starts").read_text())
    assert alive(pid)
    (folder / "go").touch()
    until(lambda: not alive(pid))


def assert_ran_once_and_whole(lab, job, folder):
    ended = lab.ended(job)
    assert (ended["reason"], ended["exit_code"], len(ended["attempts"])) == ("exit_code", 7, 1)
    assert lab.log(job) == WHOLE_LOG
    assert len((folder / "starts").read_text().split()) == 1


def test_no_acknowledged_submission_is_lost_when_the_server_is_killed(new_lab):
    lab, acknowledged = new_lab(), []

    def keep_submitting():
        with pytest.raises(httpx2.TransportError):
            while True:
                acknowledged.append(lab.submit("true", wait_for_hardware=True))

    with ThreadPoolExecutor() as pool:
        senders = [pool.submit(keep_submitting) for _ in range(3)]
        until(lambda: len(acknowledged) >= 30)
        lab.server.kill()
    assert [sender.result() for sender in senders] == [None] * 3
    lab.start_server_again()
    assert set(acknowledged) <= {job["id"] for job in lab.get("/jobs", limit=1000)["items"]}


@pytest.mark.parametrize("ends_meanwhile", [True, False])
def test_killing_the_worker_neither_stops_nor_repeats_a_job(new_lab, tmp_path, ends_meanwhile):
    lab = new_lab()
    worker = lab.add_worker("birch")
    job = start_half_done_job(lab, tmp_path)
    worker.kill()
    if ends_meanwhile:
        finish_unobserved(tmp_path)
    worker.argv = worker.argv[:4]  # It needs only its home now.
    worker.start()
    until(lambda: worker.output.count("Online at") == 2)
    (tmp_path / "go").touch()
    assert_ran_once_and_whole(lab, job, tmp_path)


def test_killing_the_server_and_its_own_worker_neither_stops_nor_repeats_a_job(new_lab, tmp_path):
    lab = new_lab(worker=True)
    token, job = lab.connection.token, start_half_done_job(lab, tmp_path)
    lab.server.kill()
    finish_unobserved(tmp_path)
    lab.start_server_again()
    assert lab.connection.token == token
    assert_ran_once_and_whole(lab, job, tmp_path)


def test_killing_postgresql_and_redis_neither_stops_nor_repeats_a_job(production, new_lab, tmp_path):
    database, broker, env = production
    lab = new_lab(env=env, command="server")
    lab.add_worker("birch")
    job = start_half_done_job(lab, tmp_path)
    database.kill()
    broker.kill()
    finish_unobserved(tmp_path)
    database.start()
    until(lambda: lab.http.get(f"/jobs/{job}").is_success)
    assert_ran_once_and_whole(lab, job, tmp_path)
    assert lab.run("echo with no broker")["log"] == "with no broker\n"
    broker.start()


def assert_celery_delivers(lab):
    worker = lab.add_worker("birch")

    def has_fallen_silent():
        seen = lab.node("birch")["last_seen_at"]
        time.sleep(2)
        return lab.node("birch")["last_seen_at"] == seen

    until(has_fallen_silent, "the syncs of the worker's start to be over", timeout_s=30)
    assert lab.ended(lab.submit("true"), timeout_s=25)["state"] == "succeeded", worker.output


def test_with_a_sync_a_minute_celery_delivers_the_job_through_the_server(new_lab):
    assert_celery_delivers(new_lab("--sync-interval", "1m"))


def test_with_a_sync_a_minute_celery_delivers_the_job_through_redis(production, new_lab):
    assert_celery_delivers(new_lab("--sync-interval", "1m", env=production.env, command="server"))


def test_a_silent_node_keeps_a_plain_job_while_one_with_retries_stops_itself_and_moves(new_lab, tmp_path):
    lab = new_lab(env=QUICK_SILENCE)
    frozen = lab.add_worker("birch", "--cpus", 2)
    plain = lab.submit(f"echo started; {gate(tmp_path / 'go')}; echo done")
    movable = lab.submit('echo "pid $$"; [ "$GPUFLEET_ATTEMPT" = 2 ] || exec sleep 600', retries=1, grace=0)
    lab.printed(plain, "started")
    first_pid = int(lab.printed(movable, r"pid (\d+)")[1])
    lab.add_worker("cedar")
    frozen.popen.send_signal(signal.SIGSTOP)

    lab.wait_for(movable, lambda job: len(job["attempts"]) == 2)
    assert not alive(first_pid)
    assert lab.ended(movable)["attempts"][1]["nodes"] == ["cedar"]
    assert (lab.node("birch")["state"], lab.job(plain)["state"]) == ("offline", "running")

    frozen.popen.send_signal(signal.SIGCONT)
    (tmp_path / "go").touch()
    assert (lab.ended(plain)["state"], lab.log(plain)) == ("succeeded", b"started\ndone\n")
    until(lambda: not any((lab.folder / "birch" / "launches").iterdir()))
    assert [attempt["reason"] for attempt in lab.job(movable)["attempts"]] == ["node_lost", "completed"]


def test_an_attempt_that_was_given_up_is_stopped_when_its_node_returns(new_lab):
    lab = new_lab(env=QUICK_SILENCE | {"GPUFLEET_LEASE": "10m"})
    worker = lab.add_worker("birch")
    job = lab.submit('echo "pid $$"; [ "$GPUFLEET_ATTEMPT" = 2 ] || exec sleep 600', retries=1)
    first_pid = int(lab.printed(job, r"pid (\d+)")[1])
    lab.add_worker("cedar")
    worker.kill()
    until(lambda: lab.node("birch")["state"] == "offline")
    lab.cli("nodes", "declare-dead", "birch")
    accepted = lab.ended(job)
    assert alive(first_pid)
    worker.start()
    until(lambda: not alive(first_pid) and not any((lab.folder / "birch" / "launches").iterdir()))
    assert lab.job(job) == accepted
    assert accepted["state"] == "succeeded"


@pytest.fixture
def freezer(tmp_path):
    """A process in a frozen cgroup v1 outlasts SIGKILL, as one that is stuck in a driver does."""
    top = Path("/sys/fs/cgroup/freezer")
    if not (top / "cgroup.procs").exists():
        pytest.skip("the kernel has no cgroup v1 freezer")
    needs_root("freeze a process")
    group = top / f"gpufleet-test-{time.time_ns()}"
    group.mkdir()
    yield group
    (group / "freezer.state").write_text("THAWED")
    until(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_a_card_is_quarantined_while_its_jobs_process_cant_be_killed(freezer, new_lab):
    lab = new_lab()
    lab.add_worker("birch", "--simulate", "rtx-4090:24564")
    stuck = lab.submit('echo "pid $$"; exec sleep 600', resources={"gpus": 1}, grace=0)
    pid = lab.printed(stuck, r"pid (\d+)")[1]
    waiting = lab.submit("true", resources={"gpus": 1})
    (freezer / "cgroup.procs").write_text(pid)
    (freezer / "freezer.state").write_text("FROZEN")
    lab.cli("cancel", stuck)

    reason = until(lambda: lab.node("birch")["gpus"][0]["reason"])
    assert reason == f"quarantined: process {pid} did not end on SIGKILL"
    assert [lab.job(job)["state"] for job in (stuck, waiting)] == ["running", "queued"]
    (freezer / "freezer.state").write_text("THAWED")
    assert [lab.ended(job)["state"] for job in (stuck, waiting)] == ["cancelled", "succeeded"]
