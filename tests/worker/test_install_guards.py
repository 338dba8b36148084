"""What the installer refuses, and which cards a worker's own CUDA_VISIBLE_DEVICES leaves it."""

import os

import pytest

from gpufleet.errors import UserError
from worker.devices.nvidia.numbering import listed_in
from worker.install import service


def test_another_accounts_worker_is_not_taken_over(tmp_path, monkeypatch):
    (tmp_path / "credential.json").touch()
    service.check_home_is_ours(tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(UserError, match="Run this command as that account"):
        service.check_home_is_ours(tmp_path)


@pytest.mark.parametrize(
    ("variable", "listed"),
    [(None, None), ("all", None), ("none", ""), ("0, 2,-1,1", "0,2"), ("GPU-0a", "GPU-0a")],
)
def test_the_variable_is_read_as_cuda_reads_it_and_never_stops_the_worker(variable, listed):
    assert listed_in(variable) == listed
