import os
import subprocess

import pytest

from worker.supervisor import limits, processes


@pytest.mark.parametrize(("cores_used", "allowed"), [(0.9, None), (2.0, 1)])
def test_without_a_cgroup_a_job_over_its_cpus_is_confined(monkeypatch, cores_used, allowed):
    """The clock and the CPU times are given, as a busy test machine could not supply two free cores."""
    with subprocess.Popen(["sleep", "60"]) as job:
        now_s = 0.0
        monkeypatch.setattr(limits, "now_s", lambda: now_s)
        monkeypatch.setattr(
            processes,
            "descendants",
            lambda _: [processes.look_up(job.pid)._replace(cpu_s=cores_used * now_s)],
        )
        meter = limits.Meter(cpus=1, watch_cpu=True)
        now_s = 4.0
        meter.sample()
        cores = os.sched_getaffinity(job.pid)
        job.kill()
    assert len(cores) == (allowed or len(os.sched_getaffinity(0)))
    assert bool(meter.confined_to) == bool(allowed)
