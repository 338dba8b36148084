"""One launch on this host, from its claim until the server has its results.

Each step records itself in the launch's folder and is skipped if it is there already, so a restarted
worker simply runs every launch again from the top.
"""

import contextlib
import fcntl
import logging
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

from gpufleet import wire
from gpufleet.connection import ApiError, Unreachable
from gpufleet.errors import UserError
from gpufleet.hostmemory import read_memory
from gpufleet.spec import JobSpec
from gpufleet.states import Reason
from gpufleet.units import MIB
from worker import admission, environment, mps, programs, staging
from worker.accounts import Account, account_for
from worker.courier import Courier
from worker.site import Site
from worker.supervisor import processes
from worker.supervisor.cgroups import Cgroup
from worker.supervisor.folder import LaunchFolder, private

T = TypeVar("T")
log = logging.getLogger(__name__)
STUCK_AFTER_S = 5.0
JOIN_TIMEOUT_S = 600.0
_START_SUPERVISOR = (
    "import sys; sys.path.append(sys.argv[1]); from worker.supervisor.main import main; main(sys.argv[2])"
)


class NotStarted(Exception):
    def __init__(self, reason: Reason, detail: str = "") -> None:
        self.ending = {"reason": reason.value, "detail": detail}


class Launch:
    def __init__(self, site: Site, launch_id: UUID, folder: LaunchFolder) -> None:
        self.site = site
        self.id = launch_id
        self.folder = folder
        saved = folder.read("order")
        self.order = wire.Order.model_validate(saved) if saved else None
        self.job_uid: int | None = ((folder.read("run") or {}).get("account") or {}).get("uid")
        self.notices: dict[str, str] = {}
        self.peak_vram_mb: int | None = None
        self.stuck = ""
        self.ending: dict[str, Any] | None = None
        self.finished = threading.Event()
        self._stop: dict[str, Any] | None = folder.read("stop")
        self._rivals: dict[str, dict[str, float]] = {}
        self._stop_lock = threading.Lock()
        self._interrupted = threading.Event()
        self._unwanted = threading.Event()

    def begin(self) -> None:
        threading.Thread(target=self._run, name=f"launch-{self.id}", daemon=True).start()

    def stop(self, reason: Reason, detail: str = "") -> None:
        """The first reason stands. Asking again repeats the request, in case it didn't reach the disk."""
        with self._stop_lock:
            self._stop = self._stop or {"reason": reason.value, "detail": detail}
            self._interrupted.set()
            if self.folder.has("stop"):
                return
            try:
                self.folder.write("stop", self._stop, durable=False)
                number = signal.SIGUSR1
            except OSError:
                number = signal.SIGTERM  # The disk is full. This stops the job too.
            if supervisor := self.supervisor():
                processes.send([supervisor], number)

    def disown(self) -> None:
        """The server has no use for this launch or its results."""
        self._unwanted.set()
        if not self.finished.is_set():
            self.stop(Reason.CANCELLED)

    def say(self, key: str, text: str) -> None:
        if key not in self.notices:
            self.notices[key] = text
            self.site.news.set()

    def tell_of(self, rivals: dict[str, dict[str, float]]) -> None:
        if rivals != self._rivals:
            with contextlib.suppress(OSError):
                programs.write_rivals(self.folder, rivals)
                self._rivals = rivals

    def supervisor(self) -> processes.Process | None:
        started = self.folder.read("started")
        return processes.identified(started) if started else None

    def _run(self) -> None:
        while not self.finished.is_set():
            try:
                self.ending = self.ending or self._run_to_exit()
                self._deliver()
                self.finished.set()
            except Exception:
                log.exception("Launch %s hit an error; trying again.", self.id)
                time.sleep(5)
            self.site.news.set()

    def _run_to_exit(self) -> dict[str, Any]:
        # A supervisor holds the lock for life, so taking it means that none is running.
        with self._lock() as lock:
            if not self.folder.has("started") and not self.folder.has("exit"):
                try:
                    self._prepare()
                    self._spawn(lock.fileno())
                except NotStarted as refusal:
                    return self._record(refusal.ending)
        with self._courier().shipping_checkpoints(), self._lock():
            ending = self.folder.read("exit") or self._record(self._without_supervisor())
        if cgroup := self._cgroup():
            cgroup.remove()
        return ending

    def _lock(self) -> Any:
        file = open(self.folder.lock, "w", opener=private)  # noqa: SIM115 (the caller's `with` closes it)
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def _record(self, ending: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            self.folder.write("exit", ending)
        return ending

    def _prepare(self) -> None:
        try:
            order = self.order = self.order or self._claim()
            spec = JobSpec.parse(order.spec)
            account = account_for(order.owner, self.site.settings)
            self.job_uid = account.uid if account else None
            argv, cwd = self._stage(order, spec, account)
            cards = self._admit(order, spec)
            # A replacement has a rank past those of the first nodes, and waits for nobody.
            if order.nodes > 1 and order.rank < order.nodes:
                self._wait_for_peers()
            env = environment.environment_of(spec, order, self.folder, cards, account, self.site.address)
            run = {
                "argv": argv,
                "cwd": str(cwd),
                "env": env
                | (mps.environment(self.site.home, order, cards) if self.site.settings.mps else {}),
                "account": account and asdict(account),
                "cgroup": self._make_cgroup(order),
                "cpus": order.cpus,
                # A rider only prints, and measuring it would cost its carrier time.
                "measured": order.carrier is None,
                "ram_mb": order.ram_cap_mb,
                # Each rider has its own limits in time.
                "time_limit_s": None if order.riders else spec.time_limit,
                "silence_limit_s": None if order.riders else spec.silence_limit,
                "grace_s": spec.grace,
                "lease_s": order.lease_s,
                "contact_file": str(self.site.contact_file),
                "log_cap_bytes": self.site.settings.log_cap * MIB,
            }
            self.folder.write("run", run, durable=False)
            self.folder.set_aside_space()
        except UserError as error:
            raise NotStarted(Reason.SETUP_FAILED, str(error)) from None
        except OSError as error:
            raise NotStarted(Reason.NODE_FAULT, f"The node could not set it up: {error}.") from None

    def _stage(self, order: wire.Order, spec: JobSpec, account: Account | None) -> tuple[list[str], Path]:
        """The command line and the working directory."""

        def fetch(sha256: str, target: Path) -> None:
            server, pause = self.site.server, self._interrupted.wait
            self._patiently(lambda: server.fetch(self.id, sha256, target, lambda: not pause(1)))

        carrier = LaunchFolder(self.folder.path.with_name(str(order.carrier)))
        while order.carrier and not carrier.has("started"):
            self._patiently(lambda: self._interrupted.wait(0.05))
        cwd = staging.stage(fetch, self.folder, order, spec)
        argv = programs.prepare(fetch, self.folder, carrier if order.carrier else None, order, spec, account)
        if account:
            staging.hand_over(self.folder, account)
        return argv, cwd

    def _claim(self) -> wire.Order:
        claim = self.folder.read("nonce") or {"nonce": secrets.token_hex(16)}
        self.folder.write("nonce", claim)
        try:
            order = self._patiently(lambda: self.site.server.claim(self.id, claim["nonce"]))
        except ApiError as refusal:
            raise NotStarted(Reason.SUPERVISOR_LOST, str(refusal)) from None
        self.folder.write("order", order.model_dump(mode="json"), durable=False)
        return order

    def _patiently(self, call: Callable[[], T]) -> T:
        """Wait out a server outage, unless the launch is stopped meanwhile."""
        while not self._stop:
            try:
                return call()
            except Unreachable:
                self._interrupted.wait(1)
        raise NotStarted(Reason(self._stop["reason"]), self._stop["detail"])

    def _admit(self, order: wire.Order, spec: JobSpec) -> list[wire.CardReading]:
        """Wait until the job's memory is there. Returns its cards as the driver numbers them now."""
        cards: list[wire.CardReading] = []

        def shortfall() -> str:
            cards[:] = (self.site.host.cards().cards or []) if order.cards else []
            return admission.vram_shortfall(order, cards) or admission.ram_shortfall(
                order, cards, read_memory().available_mb
            )

        short = admission.wait_for_room(
            shortfall,
            self.site.settings.memory_wait,
            lambda text: self.say(text, text),
            self._interrupted.wait,
        )
        if self._stop:
            raise NotStarted(Reason(self._stop["reason"]), self._stop["detail"])
        if short and (spec.ram_wait == "requeue" or admission.vram_shortfall(order, cards)):
            raise NotStarted(Reason.HANDED_BACK, f"The node handed it back: {short}.")
        if short:
            self.say("short_of_ram", f"Warning: started as ram_wait is warn, although {short}.")
        return [card for card in cards if card.uuid in {share.uuid for share in order.cards}]

    def _wait_for_peers(self) -> None:
        """No part of a gang starts until every part can."""
        deadline = time.monotonic() + JOIN_TIMEOUT_S
        while missing := self._patiently(lambda: self.site.server.ready(self.id)):
            if time.monotonic() > deadline:
                raise NotStarted(Reason.HANDED_BACK, f"{', '.join(missing)} did not get ready in time.")
            self._interrupted.wait(0.2)

    def _make_cgroup(self, order: wire.Order) -> dict[str, Any] | None:
        if self.site.cgroups is None:
            return None
        arguments = self.site.cgroups.child(str(self.id))
        try:
            Cgroup(**arguments).create(order.cpus, order.ram_cap_mb)
        except OSError as error:
            Cgroup(**arguments).remove()
            self.say("no_cgroup", f"Its limits are enforced by watching, as its cgroup failed: {error}.")
            return None
        return arguments

    def _cgroup(self) -> Cgroup | None:
        arguments = (self.folder.read("run") or {}).get("cgroup")
        return Cgroup(**arguments) if arguments else None

    def _spawn(self, lock: int) -> None:
        packages = Path(__file__).parents[1]
        try:
            with open(self.folder.path / "supervisor.err", "w", opener=private) as errors:
                subprocess.run(
                    [sys.executable, "-I", "-S", "-c", _START_SUPERVISOR, packages, self.folder.path],
                    stdin=subprocess.DEVNULL,
                    stdout=errors,
                    stderr=errors,
                    cwd="/",
                    env={k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"},
                    pass_fds=[lock],
                    start_new_session=True,
                )
        except OSError as error:
            raise NotStarted(Reason.NODE_FAULT, f"The node could not start a supervisor: {error}.") from None

    def _without_supervisor(self) -> dict[str, Any]:
        """The supervisor is gone and left no exit status. Clear up after it."""
        started = self.folder.read("started")
        errors = self.folder.path / "supervisor.err"
        last_words = "".join(errors.read_text(errors="replace").splitlines()[-1:]) if errors.exists() else ""
        if not self.folder.has("started"):
            return {
                "reason": Reason.NODE_FAULT.value,
                "detail": f"Its supervisor did not start. {last_words}",
            }
        if not started or started["boot_id"] != processes.boot_id():
            return {"reason": Reason.NODE_LOST.value, "detail": "The host restarted while it ran."}
        cgroup, since_s = self._cgroup(), time.monotonic()
        while left := [*processes.marked_with(str(self.id)), *(cgroup.members() if cgroup else [])]:
            processes.send(left, signal.SIGKILL)
            if time.monotonic() > since_s + STUCK_AFTER_S:
                self.stuck = f"process {left[0].pid} did not end on SIGKILL"
            time.sleep(0.1)
        self.stuck = ""
        detail = f"Its supervisor was killed, so the job was stopped too. {last_words}"
        return {"reason": Reason.SUPERVISOR_LOST.value, "detail": detail.strip()}

    def _courier(self) -> Courier:
        return Courier(self.site, self.id, self.folder, self.job_uid, self._unwanted)

    def _deliver(self) -> None:
        assert self.ending
        if self.folder.has("started") and not self.folder.has("delivered"):
            if notice := self._courier().deliver(with_checkpoint=self.ending["reason"] != Reason.COMPLETED):
                self.say("files_kept", notice)
            with contextlib.suppress(OSError):
                self.folder.write("delivered", {}, durable=False)
