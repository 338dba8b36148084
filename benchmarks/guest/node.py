"""The guest as a node of a fleet whose server runs on this machine."""

import re
import shlex
from collections.abc import Callable
from typing import Any

from benchmarks.guest.machine import Guest
from tests.support.lab import Lab
from tests.support.waiting import until

HOME = "/var/lib/gpufleet-worker"
UNIT = "gpufleet-worker"
PYTHON = f"{HOME}/install/current/bin/python"
PATIENCE_S = 3600
# tail holds a line whole, and this one has no end.
TAKE_400_MIB = "head -c 400M /dev/zero | tail > /dev/null"


class Node:
    def __init__(self, guest: Guest, lab: Lab, name: str = "guest", unit: str = UNIT) -> None:
        self.guest, self.lab, self.name, self.unit = guest, lab, name, unit

    @property
    def shown(self) -> dict[str, Any]:
        return self.lab.node(self.name)

    def journal(self) -> str:
        return self.guest.run(f"journalctl --no-pager --lines 40 --unit {self.unit}")

    def wait_until(self, condition: Any) -> Any:
        return until(condition, self.journal, PATIENCE_S)

    def after(self, action: str | Callable[[], object]) -> str:
        """Run lines or a function that start the worker anew. Return what it then says enforces limits."""
        since = self.guest.run("date +@%s.%N")[:-3]
        self.guest.run(action) if isinstance(action, str) else action()
        asked = f"sleep 10; journalctl --no-pager --quiet --since {since} --unit {self.unit}"
        return self.wait_until(lambda: re.search(r"enforced by (.*)\.", self.guest.run(asked)))[1]

    def with_options(self, *options: str) -> str:
        """Change the worker's options as an admin would."""
        write = f"{PYTHON} -m gpufleet worker --home {HOME} --write-unit /etc/systemd/system"
        self.guest.run(f"systemctl stop {UNIT}; {write} {shlex.join(options)}; systemctl daemon-reload")
        return self.after(f"systemctl start {UNIT}")

    def submit(self, command: str, ram: str = "200MiB", cpus: float = 0.5, **job: Any) -> int:
        return self.lab.submit(command, resources={"node": self.name, "ram": ram, "cpus": cpus}, **job)

    def printed(self, job_id: int, text: str) -> None:
        def has_printed() -> bool:
            has_ended, log = self.lab.job(job_id)["attempts"][-1:], self.lab.log(job_id).decode()
            assert text in log or not (has_ended and has_ended[0]["reason"]), (
                f"{self.lab.events(job_id)}\n{log}"
            )
            return text in log

        self.wait_until(has_printed)

    def ended(self, job_id: int, reason: str = "completed") -> str:
        """Wait for a job to end for this reason, at its first attempt. Return its log."""
        attempts = self.lab.ended(job_id, PATIENCE_S)["attempts"]
        log = self.lab.log(job_id).decode()
        assert [one["reason"] for one in attempts] == [reason], f"{self.lab.events(job_id)}\n{log}"
        return log

    def start_waiting(self, then: str, first: str = ":", **job: Any) -> int:
        """Start a job that waits for `release`, and then runs the given lines."""
        job_id = self.submit(
            f"{first}; echo waiting; until [ -e /dev/shm/go-$GPUFLEET_JOB_ID ]; do sleep 10; done; {then}",
            **job,
        )
        self.printed(job_id, "waiting")
        return job_id

    def release(self, job_id: int) -> None:
        assert self.lab.job(job_id)["state"] == "running", self.lab.events(job_id)
        self.guest.run(f"touch /dev/shm/go-{job_id}")

    def busy_share(self, cpus: float, **job: Any) -> float:
        """Return how many cores two endless loops got, in a job with that many CPUs."""
        loops = "timeout 10 sh -c 'while :; do :; done' &"
        timed = f'TIMEFORMAT="%R %U %S"; time {{ {loops} {loops} wait; }}'
        real, user, system = map(
            float, self.ended(self.submit(f"bash -c {shlex.quote(timed)}", cpus=cpus, **job)).split()
        )
        return (user + system) / real
