"""What any release stored opens whole: the home, a backup, a worker's home, and checkpoints."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from tests.releases.record import worker_env
from tests.support import services
from tests.support.contents import everything
from tests.support.lab import GPUFLEET, Lab, Process

pytestmark = pytest.mark.slow
KEEP = {f"GPUFLEET_KEEP_{what}": "forever" for what in ("LOGS", "UPLOADS", "CHECKPOINTS")}
# The worker's home has been copied, so it is let in once its old self has fallen silent.
QUICK = {"GPUFLEET_OFFLINE_AFTER": "3s"}


@pytest.fixture(
    params=sorted(Path(__file__).parent.glob("*/state.tar.xz")), ids=lambda path: path.parent.name
)
def expected(request, tmp_path):
    with tarfile.open(request.param) as tar:
        tar.extractall(tmp_path, filter="tar")
    return json.loads((tmp_path / "expected.json").read_text())


def as_far_as(old, new):
    """`new`, less the fields that have been added since."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: as_far_as(old[key], new[key]) for key in old.keys() & new.keys()}
    if isinstance(old, list) and isinstance(new, list):
        return [*map(as_far_as, old, new), *new[len(old) :]]
    return new


def assert_all_is_shown(lab, expected):
    shown = everything(lab)
    events = shown[f"/jobs/{expected['unreported']}/events"]
    events[:] = [event for event in events if "went offline" not in event["text"]]
    assert as_far_as(expected["shown"], shown) == expected["shown"]
    as_ann = lab.http.get("/me", headers={"Authorization": f"Bearer {expected['anns_token']}"})
    assert as_ann.json()["username"] == "ann"
    assert lab.http.get("/adapters/1/download").content.startswith(b"PK")


def test_its_home_opens_and_its_worker_goes_on_where_it_was(expected, tmp_path):
    with Lab(tmp_path, env=KEEP | QUICK) as lab:
        assert_all_is_shown(lab, expected)
        argv = [lab.program, "worker", "--home", tmp_path / "birch", "--server", lab.url]
        lab.workers["birch"] = Process(argv, lab.env | worker_env(tmp_path), tmp_path / "birch.log")
        job = lab.ended(expected["unreported"])
        assert (job["state"], len(job["attempts"]), lab.log(job["id"])) == (
            "succeeded",
            1,
            b"before\nafter\n",
        )
        assert lab.http.get(f"/jobs/{job['id']}/artifacts/last").content == b"after\n"
        assert lab.run('[ "$KEY" = "open sesame" ]', secrets=["KEY"])["state"] == "succeeded"
        for job in expected["paused"]:
            lab.post(f"/jobs/{job}/resume")
        for job in expected["paused"]:
            assert lab.ended(job, 300)["state"] == "succeeded", lab.log(job)
            assert b"Resuming from the checkpoint" in lab.log(job)


def test_its_backup_restores_into_postgresql(expected, tmp_path):
    with services.stack() as stack:
        restore = [GPUFLEET, "restore", tmp_path / "backup.zip", "--home", tmp_path / "new" / "server"]
        subprocess.run(restore, env=stack.env, check=True)
        with Lab(tmp_path / "new", env=stack.env | KEEP, command="server") as lab:
            assert_all_is_shown(lab, expected)
