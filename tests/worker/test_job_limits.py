"""What `gpufleet doctor` says of the limits that jobs inherit, on folder trees that stand for /."""

import pwd
import resource

import pytest

from worker.host import job_limits
from worker.host.job_limits import Inherited


@pytest.mark.parametrize(
    ("enforcement", "files", "locked", "has_infiniband", "warned"),
    [
        ("cgroup v2", 524288, resource.RLIM_INFINITY, True, []),
        ("cgroup v2", 524288, 8 * 2**20, False, []),
        ("watching", 1024, 8 * 2**20, True, ["limits", "open files", "locked memory"]),
    ],
)
def test_the_workers_limits_count_and_not_the_shells(
    tmp_path, enforcement, files, locked, has_infiniband, warned
):
    noted = Inherited(enforcement=enforcement, open_files=files, locked_bytes=locked)
    (tmp_path / "limits.json").write_text(noted.model_dump_json())
    (tmp_path / "sys/class/infiniband" / ("mlx5_0" * has_infiniband)).mkdir(parents=True)
    checks = job_limits.check_inherited(tmp_path, tmp_path)
    assert [
        check.name for check in checks if check.status == "warn" and "--write-unit" in check.fix
    ] == warned


def test_a_worker_notes_its_limits_and_without_a_note_the_shells_are_shown(tmp_path):
    assert "from this shell" in job_limits.check_inherited(tmp_path, tmp_path)[0].found
    job_limits.record(tmp_path, None)
    assert "watching, at the worker's last start" in job_limits.check_inherited(tmp_path, tmp_path)[0].found


@pytest.mark.parametrize(
    ("remove_ipc", "lingers", "is_warned"), [("yes", False, True), ("yes", True, False), ("no", False, False)]
)
def test_an_account_whose_logout_would_empty_shared_memory_is_named(
    tmp_path, monkeypatch, remove_ipc, lingers, is_warned
):
    person = pwd.getpwuid(65534).pw_name
    for folder in ("run/systemd/system", "dev/shm", f"var/lib/systemd/linger/{person * lingers}"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "loginctl").write_text(f"#!/bin/sh\necho {remove_ipc}")
    (tmp_path / "loginctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    check = job_limits.check_shared_memory(["root", person], tmp_path)
    assert (check.fix == f"sudo loginctl enable-linger {person}") == is_warned


def test_a_host_without_shared_memory_is_warned(tmp_path):
    assert "--shm-size" in job_limits.check_shared_memory([], tmp_path).fix
