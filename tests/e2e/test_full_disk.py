"""A server whose disk is full still lets people look, cancel and delete."""

import shutil

import httpx2
import pytest

from tests.support import disks
from tests.support.lab import Lab, gate
from tests.support.programs import needs_root
from tests.support.waiting import until

MIB = 2**20


@pytest.fixture
def lab(tmp_path):
    needs_root("mount a small disk")
    with (
        disks.small_disk(tmp_path / "server", 100),
        Lab(tmp_path, env={"GPUFLEET_DISK_RESERVE": "20MiB"}) as lab,
    ):
        lab.add_worker("birch", "--cpus", 4)
        with httpx2.Client(base_url=lab.url, trust_env=False) as lab.browser:
            lab.browser.get(lab.printed_link)
            yield lab


def writing(mb, pieces=1):
    return f"cd $GPUFLEET_OUTPUT_DIR; head -c {mb}M /dev/urandom | split -b {mb * MIB // pieces}"


@pytest.mark.parametrize("pieces", [1, 1200])
def test_an_output_that_does_not_fit_waits_alone_says_why_and_can_be_cancelled(lab, pieces):
    job = lab.submit(writing(120, pieces))
    assert "and 120 MiB are needed" in lab.wait_for(job, lambda job: job["detail"])["detail"]
    assert "The job waits" in lab.cli("status", job).stdout and "The job waits" in lab.events(job)
    assert lab.run(writing(10))["state"] == "succeeded" and lab.job(job)["state"] == "running"
    assert lab.browser.get("/readyz").json()["status"] == "degraded"
    assert f"which wait: {job}" in lab.browser.get("/").text
    lab.cli("cancel", job)
    ended = lab.ended(job)
    assert (ended["state"], ended["attempts"][0]["kept"][0]["size_bytes"]) == ("cancelled", 120 * MIB)
    assert shutil.disk_usage(lab.home).free > 20 * MIB and lab.browser.get("/readyz").json()["status"] == "ok"
    assert "are needed" in lab.cli("download", job, check=False).stderr
    assert lab.job(job)["attempts"][0]["kept"]


def test_a_waiting_job_ends_once_another_jobs_files_are_deleted(lab):
    first = lab.run(writing(40))["id"]
    second = lab.submit(writing(45))
    lab.wait_for(second, lambda job: job["detail"])
    refusal = lab.http.post("/uploads", content=bytes(45 * MIB))
    assert refusal.status_code == 507 and "Ask an admin" in refusal.json()["detail"]
    lab.cli("delete-files", first)
    assert (lab.ended(second)["state"], lab.job(second)["detail"]) == ("succeeded", "")
    assert [len(data) for data in lab.files(second).values()] == [45 * MIB]


def test_a_server_starts_on_a_full_disk_and_people_can_look_cancel_and_delete(lab, tmp_path):
    done, running = (
        lab.run(writing(30))["id"],
        lab.submit(f"{gate(tmp_path / 'go')}; echo last words; sleep 600"),
    )
    lab.wait_for(running, lambda job: job["started_at"])
    lab.server.kill()
    disks.fill(lab.home)
    (tmp_path / "go").touch()
    lab.start_server_again()
    assert (
        lab.browser.get("/readyz").json()["disk"] is False and "has a full disk" in lab.browser.get("/").text
    )
    lab.cli("cancel", running)
    assert lab.ended(running)["state"] == "cancelled" and "end of its log" in lab.events(running)
    lab.cli("delete-files", done)
    until(lambda: lab.browser.get("/readyz").json()["disk"])
    assert lab.run(writing(1))["state"] == "succeeded" and "Traceback" not in lab.server.output
