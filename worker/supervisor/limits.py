"""Measuring a running job, and holding it to its limits where no cgroup does."""

import math
import os
import time

from worker.supervisor import processes
from worker.supervisor.folder import now_s

SAMPLE_S = 0.25
CPU_WINDOW_S = 3.0
CPU_TOLERANCE = 1.25
# Reading the memory of a large process tree is slow, so samples are spaced to cost this share of a core.
COST_SHARE = 0.01


class Meter:
    def __init__(self, cpus: float, watch_cpu: bool) -> None:
        self.ram_mb: int | None = None
        self.peak_ram_mb: int | None = None
        self.confined_to: list[int] = []
        self._cpus = cpus
        self._watch_cpu = watch_cpu
        self._due_s = now_s() + SAMPLE_S
        self._window = (now_s(), 0.0)

    def sample(self) -> None:
        if now_s() < self._due_s:
            return
        # CPU time, since a sample that had to wait for a core cost no more than any other.
        began_s = time.process_time()
        tree = processes.descendants(os.getpid())
        if tree:
            self.ram_mb = processes.memory_mb(tree)
            self.peak_ram_mb = max(self.peak_ram_mb or 0, self.ram_mb)
        if self._watch_cpu:
            self._enforce_cpus(tree)
        self._due_s = now_s() + min(5, max(SAMPLE_S, (time.process_time() - began_s) / COST_SHARE))

    def _enforce_cpus(self, tree: list[processes.Process]) -> None:
        since_s, before_s = self._window
        elapsed_s = now_s() - since_s
        if elapsed_s < CPU_WINDOW_S:
            return
        cpu_s = sum(process.cpu_s for process in tree)
        self._window = (now_s(), cpu_s)
        count = math.ceil(self._cpus)
        if (cpu_s - before_s) / elapsed_s > count * CPU_TOLERANCE:
            cores = sorted(os.sched_getaffinity(0))
            # Starting from the pid spreads confined jobs over the cores.
            self.confined_to = (cores * 2)[os.getpid() % len(cores) :][:count]
            processes.confine(tree, self.confined_to)
