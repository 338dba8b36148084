"""Start a job once, keep its output, stop it when told or when a limit is hit, and record its end."""

import contextlib
import os
import resource  # noqa: F401 (or else os.wait4 loads it in every supervisor)
import select
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

from worker.supervisor import endings, processes, sessions, spawning
from worker.supervisor.cgroups import Cgroup
from worker.supervisor.folder import LaunchFolder, last_contact_s, now_s
from worker.supervisor.limits import Meter
from worker.supervisor.masking import Masker
from worker.supervisor.output import Log

TICK_S = 0.25
IDLE_TICK_S = 1.0
STRAY_GRACE_S = 5.0
STUCK_AFTER_S = 5.0
# For how long a job that has ended on a full disk keeps its cards, for the sake of its log.
WAIT_FOR_SPACE_S = 300.0
_NO_STATUS: dict[str, Any] = {"ram_mb": None, "peak_ram_mb": None, "stuck": "", "notices": {}}
_VMSTAT = Path("/proc/vmstat")
_UNLESS_SET: dict[str, Any] = {"measured": True, "ram_mb": None, "lease_s": None, "silence_limit_s": None}


class Supervisor:
    def __init__(self, folder: LaunchFolder, run: dict[str, Any], secrets: dict[str, str]) -> None:
        self.folder = folder
        self.run = _UNLESS_SET | run
        self.secrets = secrets
        self.masker = Masker(secrets.values())
        self.cgroup = Cgroup(**run["cgroup"]) if run.get("cgroup") else None
        self.log = Log(folder.log, run["log_cap_bytes"])
        self.meter = Meter(run["cpus"], watch_cpu=self.cgroup is None)
        self.started_s = self.last_output_s = now_s()
        self.host_kills = 0 if self.cgroup else processes.counter(_VMSTAT, "oom_kill")
        self.exit_code: int | None = None
        self.duration_s: float | None = None
        self.stopped_for: tuple[str, str] | None = None
        self.kill_at_s = float("inf")
        self.sent_sigterm: set[int] = set()
        self.host_is_stopping = False
        self.status = _NO_STATUS
        self.stuck = ""

    def supervise(self) -> dict[str, Any]:
        spawning.adopt_orphans()
        wake, listener = self._catch_signals(), sessions.listen_for_sessions(self.folder)
        self.folder.write("started", {**processes.identity(os.getpid()), "at_s": self.started_s})
        if cause := self._cause_to_stop():
            return {"reason": cause[0], "detail": cause[1]}
        pipe, job_end = os.pipe()
        try:
            stdio = (subprocess.DEVNULL, job_end, job_end)
            self.main = spawning.spawn(self.run, self.run["argv"], self.secrets, stdio, is_main=True)
        except (OSError, subprocess.SubprocessError) as error:
            return self._could_not_start(error)
        # Our copy of `job_end` stays open, so that the pipe never reads as closed.
        os.set_blocking(pipe, False)
        while self._reap():
            self._enforce()
            self._write_status()
            if listener and self.exit_code is not None:
                listener.close()
                listener = None
            ready = select.select(
                [pipe, wake, *([listener.fileno()] if listener else [])], [], [], self._tick_s()
            )[0]
            if listener and listener.fileno() in ready:
                sessions.accept(listener, self.folder, self.run, self.secrets)
            if wake in ready:
                os.read(wake, 4096)
            self._copy_output(pipe)
        self._copy_output(pipe)
        self.log.add(self.masker.finish())
        while problem := processes.run_cleanup(self.run):
            self.stuck = problem
            self._write_status()
            time.sleep(1)
        self.stuck = ""
        self._close_log()
        self._write_status()
        return self._ending()

    def _close_log(self) -> None:
        give_up_s = now_s() + WAIT_FOR_SPACE_S
        if not self.log.finish():
            self.folder.free_space_for_log()
            while not self.log.finish() and now_s() < give_up_s and not self._must_end_now():
                time.sleep(TICK_S)
        self.log.close()

    def _must_end_now(self) -> bool:
        return self.host_is_stopping or (self.folder.read("stop") or {}).get("reason") == "cancelled"

    def _tick_s(self) -> float:
        """Return how long to sleep between deadline checks and samples. Output and signals end the sleep."""
        is_idle = self.exit_code is None and not self.stopped_for
        return IDLE_TICK_S if is_idle and not self.run["measured"] else TICK_S

    def _catch_signals(self) -> int:
        wake = spawning.wake_on_signals()
        # Handlers, unlike SIG_IGN, are not passed on to the job.
        for number in (signal.SIGCHLD, signal.SIGUSR1, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "host_is_stopping", True))
        return wake

    def _could_not_start(self, error: Exception) -> dict[str, Any]:
        program = self.run["argv"][0]
        if isinstance(error, FileNotFoundError) and error.filename == program:
            advice = "Check its spelling, and that it is installed on the node."
            if " " in program:
                advice = "Give each argument as its own list item, or the whole command as one string."
            return {
                "reason": "setup_failed",
                "exit_code": 127,
                "detail": f"{program!r} was not found. {advice}",
            }
        return {"reason": "setup_failed", "exit_code": 126, "detail": f"Could not start {program!r}: {error}"}

    def _copy_output(self, pipe: int) -> None:
        try:
            self.log.add(self.masker.feed(os.read(pipe, 1024**2)))
            self.last_output_s = now_s()
        except BlockingIOError:
            self.log.flush()

    def _reap(self) -> bool:
        """Collect ended children. Return True while any process of the job is left."""
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                return bool(self.cgroup and self.cgroup.members())
            if pid == 0:
                return True
            if pid == self.main.pid and self.exit_code is None:
                code = self.main.returncode = os.waitstatus_to_exitcode(status)
                self.exit_code = spawning.exit_status(code)
                self.duration_s = now_s() - self.started_s
                if self.meter.peak_ram_mb is None and self.run["measured"]:
                    self.meter.peak_ram_mb = usage.ru_maxrss // 1024
                if not self.stopped_for:
                    self.kill_at_s = now_s() + min(self.run["grace_s"], STRAY_GRACE_S)

    def _enforce(self) -> None:
        if self.run["measured"]:
            self.meter.sample()
        if self.exit_code is None and (cause := self._over_memory()):
            self.stopped_for = self.stopped_for or cause
            self.kill_at_s = min(self.kill_at_s, now_s())
        elif self.exit_code is None and not self.stopped_for and (cause := self._cause_to_stop()):
            self._reap()
            if self.exit_code is None:
                self.stopped_for = cause
                self.kill_at_s = now_s() + self.run["grace_s"]
                # Only the main process: its data loaders must live while it saves a checkpoint.
                os.kill(self.main.pid, signal.SIGTERM)
        if self.exit_code is not None or now_s() >= self.kill_at_s:
            self._signal_remaining()

    def _signal_remaining(self) -> None:
        left = {*processes.descendants(os.getpid()), *(self.cgroup.members() if self.cgroup else [])}
        if now_s() < self.kill_at_s:
            # A shell dies without passing SIGTERM on, so each process that it orphans gets its own.
            orphans = [p for p in left if p.parent == os.getpid() and p.pid not in self.sent_sigterm]
            processes.send(orphans, signal.SIGTERM)
            self.sent_sigterm.update(process.pid for process in orphans)
            return
        processes.send(left, signal.SIGKILL)
        if left and now_s() > self.kill_at_s + STUCK_AFTER_S:
            pids = ", ".join(map(str, sorted({process.pid for process in left})[:10]))
            self.stuck = f"process {pids} did not end on SIGKILL"

    def _over_memory(self) -> tuple[str, str] | None:
        limit_mb = self.run["ram_mb"]
        killed = self.cgroup and self.cgroup.oom_kills()
        if limit_mb and (killed or (not self.cgroup and (self.meter.ram_mb or 0) > limit_mb)):
            return "host_out_of_memory", f"It went over its {limit_mb} MiB of RAM. Raise resources.ram."
        return None

    def _cause_to_stop(self) -> tuple[str, str] | None:
        run, now = self.run, now_s()
        if request := self.folder.read("stop"):
            return request["reason"], request["detail"]
        if asked := self._asks_for_requeue():
            return asked
        if self.host_is_stopping:
            return "node_lost", "Its supervisor got SIGTERM, as it does when the host shuts down."
        if run["lease_s"] and now > last_contact_s(Path(run["contact_file"])) + run["lease_s"]:
            return "lease_expired", f"The node had no contact with the server for {run['lease_s']:g} s."
        if (limit_s := self.folder.time_limit_s(run["time_limit_s"])) and now > self.started_s + limit_s:
            return "time_limit", f"It reached its time limit of {limit_s:g} s. Raise time_limit."
        if run["silence_limit_s"] and now > self.last_output_s + run["silence_limit_s"]:
            return "silence_limit", f"It printed nothing for {run['silence_limit_s']:g} s, its silence_limit."
        return None

    def _asks_for_requeue(self) -> tuple[str, str] | None:
        asks = self.run.get("may_requeue") and os.path.lexists(self.folder.requeue)
        return ("preempted", "It asked to be queued again, with `scontrol requeue`.") if asks else None

    def _write_status(self) -> None:
        notices = {}
        if self.log.cut_at is not None:
            notices["log_cut"] = (
                f"The log hit its cap or a full disk. Output after byte {self.log.cut_at:,} is left out, "
                "except for the last part."
            )
        if self.meter.confined_to:
            notices["cpu_overrun"] = (
                f"It used more than its {self.run['cpus']:g} CPUs, and is now held to that many cores."
            )
        status = {
            "ram_mb": self.meter.ram_mb,
            "peak_ram_mb": self.meter.peak_ram_mb,
            "stuck": self.stuck,
            "notices": notices,
        }
        if status != self.status:
            with contextlib.suppress(OSError):
                self.folder.write("status", status, durable=False)
                self.status = status

    def _ending(self) -> dict[str, Any]:
        assert self.exit_code is not None
        kills = self.cgroup.oom_kills() if self.cgroup else processes.counter(_VMSTAT, "oom_kill")
        reason, detail = (
            self.stopped_for
            or self._over_memory()
            or self._asks_for_requeue()
            or endings.classify(self.exit_code, self.log.recent, kills > self.host_kills)
        )
        return {
            "reason": reason,
            "detail": detail,
            "exit_code": (self.folder.read("stop") or {}).get("exit_code", self.exit_code),
            "duration_s": self.duration_s,
        }
