"""One launch on this host, from its claim until the server has its results.

Each step records itself in the launch's folder and is skipped if it is there already, so a restarted
worker simply runs every launch again from the top.
"""

import contextlib
import logging
import secrets
import signal
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from uuid import UUID

from gpufleet import wire
from gpufleet.connection import ApiError, Unreachable
from gpufleet.errors import UserError
from gpufleet.hostmemory import read_memory
from gpufleet.spec import JobSpec
from gpufleet.states import Reason
from gpufleet.units import parse_duration
from worker import kinds
from worker.context import Context
from worker.environments import setup
from worker.host import ports
from worker.host.accounts import Account, account_for
from worker.kinds.base import StagedLaunch
from worker.launch import admission, jobfiles, live_checkpoints, saved_state, staging, supervision, workdir
from worker.launch.activity import Activity
from worker.launch.artifact_uploader import ArtifactUploader
from worker.launch.file_listing import Tally
from worker.launch.metrics_file import MetricsFile
from worker.launch.process_spec import ProcessSpec
from worker.launch.supervision import NotStarted
from worker.launch.watch import watching
from worker.metrics.collector import Collector
from worker.supervisor import processes
from worker.supervisor.cgroups import Cgroup
from worker.supervisor.folder import LaunchFolder, last_contact_s, now_s

T = TypeVar("T")
log = logging.getLogger(__name__)
JOIN_TIMEOUT_S = 600.0
TRIES = 3
# How long after its grace a stopped job may still run before the worker kills it.
LATE_S = 10.0
STRAY_GRACE_S = 5.0
# A cancelled job stops trying to send its files after this many failures, if syncs do get through.
TRIES_ONCE_CANCELLED = 10


class Launch:
    def __init__(self, context: Context, launch_id: UUID, folder: LaunchFolder) -> None:
        self.context = context
        self.id = launch_id
        self.folder = folder
        self.order, self.job_uid = saved_state.order_in(folder), saved_state.uid_in(folder)
        self.metrics = MetricsFile(folder, self.add_notice)
        self.activity, self.ports = Activity(), ports.JobPorts(str(launch_id))
        self.kept: wire.Kept | None = None
        self.notices: dict[str, str] = {}
        self.peak_vram_mb: int | None = None
        self.stuck = ""
        self.ending: dict[str, Any] | None = None
        self.finished = threading.Event()
        self._stop = saved_state.stop_in(folder)
        self._kill_at_s: float | None = None
        self._last_complaint, self._has_spawned = "", False
        self._peer_losses: dict[str, dict[str, float]] = {}
        self._collector: Collector | None = None
        self._time_limit_s: float | None = None
        self._stop_lock = threading.Lock()
        self._interrupted = threading.Event()
        self._unwanted = threading.Event()

    def begin(self) -> None:
        threading.Thread(target=self._run, name=f"launch-{self.id}", daemon=True).start()

    def stop(self, reason: Reason, detail: str = "") -> None:
        """Ask the launch to stop. The first reason stands; a repeat is written again, in case it was lost."""
        with self._stop_lock:
            self._stop = self._stop or {"reason": reason.value, "detail": detail}
            self._interrupted.set()
            is_first, self._kill_at_s = (
                not self._kill_at_s,
                self._kill_at_s or now_s() + self._grace_s() + LATE_S,
            )
            if self.ending:
                return
            if self.folder.setup.path.exists():
                supervision.ask_to_stop(self.folder.setup, self._stop)
            is_asked = supervision.ask_to_stop(self.folder, self._stop)
            # Its supervisor should do this, but a damaged folder can keep it from hearing.
            if now_s() > self._kill_at_s or (is_first and not is_asked):
                processes.send(
                    processes.marked_with(str(self.id)), signal.SIGTERM if is_first else signal.SIGKILL
                )

    @property
    def is_stopping(self) -> bool:
        return bool(self._stop)

    def note_card(self, card: wire.CardReading) -> None:
        """Count a card's work as a use of the launch, if that has all of the card or a process on it."""
        if (card.utilization_pct or 0) >= wire.IDLE_BELOW_PCT and self.order:
            is_whole = any(share.whole and share.uuid == card.uuid for share in self.order.cards)
            if is_whole or any(process.launch == self.id for process in card.processes):
                self.activity.touch()

    def _grace_s(self) -> float:
        grace = self.order.spec.get("grace") if self.order else None
        return JobSpec.model_fields["grace"].default if grace is None else parse_duration(grace)

    def discard(self) -> None:
        """Stop the launch and send none of its results, as the server no longer wants it."""
        self._unwanted.set()
        if not self.finished.is_set():
            self.stop(Reason.CANCELLED)

    def add_notice(self, key: str, text: str) -> None:
        if key not in self.notices:
            self.notices[key] = text
            self.context.wake.set()

    def complain(self, error: Exception) -> None:
        """Log an error in handling this launch, unless it is the same as the last."""
        if repr(error) != self._last_complaint:
            log.warning("Launch %s hit an error; the others go on.", self.id, exc_info=error)
        self._last_complaint = repr(error)

    def set_peer_losses(self, peer_losses: dict[str, dict[str, float]]) -> None:
        if peer_losses != self._peer_losses:
            with contextlib.suppress(OSError):
                self.folder.publish("rivals", peer_losses)
                self._peer_losses = peer_losses

    def set_time_limit(self, seconds: float | None) -> None:
        """Pass an edited time limit on to the supervisor. 0 means no limit."""
        if seconds is None or self.order is None or seconds == self._time_limit_s:
            return
        ordered, kind = self.order.spec.get("time_limit"), kinds.named(self.order.spec.get("kind", "command"))
        if kind.is_timed and (self.folder.has("limit") or seconds != parse_duration(ordered or "0s")):
            self.folder.publish("limit", {"seconds": seconds})
        self._time_limit_s = seconds

    def supervisor(self) -> processes.Process | None:
        return supervision.supervisor_of(self.folder)

    def _run(self) -> None:
        self.ending = self._with_retries(self._run_to_exit, self._outlast_damage)
        self.kept = self._with_retries(self._deliver, self._keep_all)
        self.finished.set()
        self.context.wake.set()

    def _with_retries(self, step: Callable[[], T], instead: Callable[[Exception], T]) -> T:
        """Try a step a few times, and then do without it. The host's own shortages are waited out."""
        errors: list[Exception] = []
        while True:
            try:
                return step() if len(errors) < TRIES else instead(errors[-1])
            except Exception as error:
                self.complain(error)
                errors = errors[-TRIES:] + [error] * (getattr(error, "errno", None) not in jobfiles.SHORTAGES)
                time.sleep(1)

    def _run_to_exit(self) -> dict[str, Any]:
        with supervision.lock(self.folder) as held:
            if not (self._has_spawned or self.folder.has("started") or self.folder.has("exit")):
                try:
                    supervision.spawn(self.folder, held, self._prepare().secrets)
                    self._has_spawned = True
                except NotStarted as refusal:
                    # It may be running all the same, if this worker has lost its record of it.
                    self._end_processes()
                    return self._record(refusal.ending)
        uploading = self.uploader().uploading_in_background(self._collect_metrics)
        with uploading, watching(self), supervision.lock(self.folder):
            ending = saved_state.ending_in(self.folder) or self._record(
                supervision.clean_up(self.folder, str(self.id), self._set_stuck)
            )
        self._remove_cgroup()
        return ending

    def _outlast_damage(self, error: Exception) -> dict[str, Any]:
        """Wait for the end of a job whose folder is no use, by watching its processes."""
        has_run = self._has_spawned or self.folder.has("started")
        while processes.marked_with(str(self.id)):
            has_run = True
            time.sleep(1)
        time.sleep(1)
        self._end_processes()
        if not has_run:
            return {
                "reason": Reason.NODE_FAULT.value,
                "detail": f"The node could not use its folder: {error}.",
            }
        with contextlib.suppress(OSError):
            if ending := saved_state.ending_in(self.folder):
                return ending
        return {"reason": Reason.SUPERVISOR_LOST.value, "detail": supervision.DAMAGED}

    def _cgroup(self) -> Cgroup | None:
        return Cgroup(**self.context.cgroups.child(str(self.id))) if self.context.cgroups else None

    def _end_processes(self) -> None:
        supervision.end_processes(str(self.id), self._cgroup(), self._set_stuck, STRAY_GRACE_S)
        self._remove_cgroup()

    def _remove_cgroup(self) -> None:
        if cgroup := supervision.cgroup_of(self.folder) or self._cgroup():
            cgroup.remove()

    def _set_stuck(self, why: str) -> None:
        self.stuck = why

    def _record(self, ending: dict[str, Any]) -> dict[str, Any]:
        with contextlib.suppress(OSError):
            self.folder.write("exit", ending)
        return ending

    def _prepare(self) -> wire.Order:
        try:
            # Its secrets are not on disk, so after a restart it is claimed again.
            order = self.order = self._claim()
            spec = JobSpec.parse(order.spec)
            account = account_for(order.owner, self.context.settings)
            self.job_uid = account.uid if account else None
            if self.folder.setup.path.exists():
                supervision.lock(self.folder.setup).close()  # A build from before a restart uses the code.
            port = ports.free_port() if kinds.named(spec.kind).has_port else None
            argv, cwd = self._stage(order, spec, account, port)
            restored, borrowed = staging.restored_paths(order)
            order.files = []
            process = ProcessSpec(
                self.context, self.folder, order, spec, account, self.add_notice, argv, cwd, port
            )
            process.set_up()
            workdir.record_baseline(self.folder, restored, borrowed)
            live_checkpoints.note_restored(self.folder)
            process.run_setup_lines()
            cards = self._admit(order, spec)
            self.folder.write("run", process.describe(cards), durable=False)
            self.folder.set_aside_space()
            # A replacement has a rank past those of the first nodes, and waits for nobody.
            if order.nodes > 1 and order.rank < order.nodes:
                self._wait_for_peers(JOIN_TIMEOUT_S + (setup.TIME_LIMIT_S if spec.needs_setup else 0))
            return order
        except UserError as error:
            raise NotStarted(Reason.SETUP_FAILED, str(error)) from None
        except OSError as error:
            if error.errno in jobfiles.SHORTAGES:
                raise
            raise NotStarted(Reason.NODE_FAULT, f"The node could not set it up: {error}.") from None
        except NotStarted:
            raise
        except Exception as error:
            # Its text may quote the order, secrets and all.
            log.exception("Launch %s could not be set up.", self.id)
            why = f"The node could not set it up: {type(error).__name__}. Its worker's log has the rest."
            raise NotStarted(Reason.NODE_FAULT, why) from None

    def _stage(
        self, order: wire.Order, spec: JobSpec, account: Account | None, port: int | None
    ) -> tuple[list[str], Path]:
        """Put the launch's files in its folder. Return its command line and working directory."""

        def fetch(sha256: str, target: Path) -> None:
            self._retrying(lambda: self.context.server.fetch(self.id, sha256, target))

        def fetch_small(hashes: list[str]) -> list[bytes]:
            return self._retrying(lambda: self.context.server.fetch_small(self.id, hashes))

        base = LaunchFolder(self.folder.path.with_name(str(order.base_launch)))
        while order.base_launch and not base.has("started"):
            self._retrying(lambda: self._interrupted.wait(0.05))
        cwd = staging.stage(fetch, fetch_small, self.folder, order, spec)
        staged = StagedLaunch(
            order,
            spec,
            self.folder,
            base if order.base_launch else None,
            account,
            fetch,
            self.add_notice,
            port,
        )
        argv = kinds.named(spec.kind).prepare(staged)
        if account:
            staging.change_owner(self.folder, account)
        return argv, cwd

    def _claim(self) -> wire.Order:
        claim = self.folder.read("nonce") or {"nonce": secrets.token_hex(16)}
        self.folder.write("nonce", claim)
        try:
            order = self._retrying(lambda: self.context.server.claim(self.id, claim["nonce"]))
        except ApiError as refusal:
            reason = Reason.SETUP_FAILED if refusal.status == 422 else Reason.SUPERVISOR_LOST
            raise NotStarted(reason, str(refusal)) from None
        # After a power cut, only these settings still matter: they say which files to send.
        matters = order.nodes > 1 or not {"outputs", "resume_workdir"}.isdisjoint(order.spec)
        self.folder.write("order", order.model_dump(mode="json", exclude={"secrets", "files"}), matters)
        return order

    def _retrying(self, call: Callable[[], T]) -> T:
        """Repeat `call` through a server outage, unless the launch is stopped meanwhile."""
        failures = 0
        while not self._stop:
            try:
                return call()
            except Unreachable as error:
                if (failures := failures + (not error.is_outage)) > 2 * TRIES:
                    raise
                self._interrupted.wait(1 + failures)
        raise NotStarted(Reason(self._stop["reason"]), self._stop["detail"])

    def _admit(self, order: wire.Order, spec: JobSpec) -> list[wire.CardReading]:
        """Wait until the job's memory is free. Return its cards as the driver numbers them now."""
        cards: list[wire.CardReading] = []

        def shortfall() -> str:
            cards[:] = (self.context.host.devices.read().cards or []) if order.cards else []
            return admission.vram_shortfall(order, cards) or admission.ram_shortfall(
                order, cards, read_memory().available_mb
            )

        short = admission.wait_for_memory(
            shortfall,
            self.context.settings.memory_wait,
            lambda text: self.add_notice(text, text),
            self._interrupted.wait,
        )
        if self._stop:
            raise NotStarted(Reason(self._stop["reason"]), self._stop["detail"])
        if short and (spec.ram_wait == "requeue" or admission.vram_shortfall(order, cards)):
            raise NotStarted(Reason.HANDED_BACK, f"The node handed it back: {short}.")
        if short:
            self.add_notice("short_of_ram", f"Warning: started as ram_wait is warn, although {short}.")
        return [card for card in cards if card.uuid in {share.uuid for share in order.cards}]

    def _wait_for_peers(self, timeout_s: float) -> None:
        """Wait until every node of the gang is ready to start."""
        deadline = time.monotonic() + timeout_s
        while missing := self._retrying(lambda: self.context.server.ready(self.id)):
            if time.monotonic() > deadline:
                raise NotStarted(Reason.HANDED_BACK, f"{', '.join(missing)} did not get ready in time.")
            self._interrupted.wait(0.2)

    def _collect_metrics(self, is_end: bool = False) -> None:
        spec = self.order.spec if self.order and not self.order.rank else {}
        try:
            if spec and kinds.named(spec.get("kind", "command")).runs_own_program:
                self._collector = self._collector or Collector(self.folder, self.job_uid, spec.get("workdir"))
                self._collector.collect(is_end)
        except OSError as error:
            log.debug("The metrics of launch %s were not collected: %s", self.id, error)
        except Exception as error:
            self.complain(error)
            self.add_notice("no_metrics", "Some metrics in its log or event files can't be read.")

    def uploader(self) -> ArtifactUploader:
        return ArtifactUploader(self.context, self.id, self.folder, self.order, self.job_uid, self.add_notice)

    def _deliver(self) -> wire.Kept | None:
        """Send the job's files. Return what stays on this host."""
        assert self.ending
        # A launch that never started has nothing of its own, and its folder may be half filled.
        if (
            not self.folder.has("started")
            and self.ending["reason"] != Reason.COMPLETED
            and not self.folder.log.exists()
        ):
            return None
        if (done := self.folder.read("delivered")) is not None:
            self.notices |= done.get("notices", {})
            return saved_state.parsed(wire.Kept, done.get("kept"))
        self._collect_metrics(is_end=True)
        uploader = self.uploader()
        kept = uploader.keep(uploader.deliver(self.ending["reason"] == Reason.COMPLETED, self._pause))
        with contextlib.suppress(OSError):
            done = {"kept": kept and kept.model_dump(), "notices": self.notices.copy()}
            self.folder.write("delivered", done, durable=bool(kept))
        return kept

    def _pause(self, seconds: float, failures: int) -> bool:
        """Sleep between two tries at sending. Return whether to give up."""
        is_cancelled = self._stop and self._stop["reason"] == Reason.CANCELLED
        if is_cancelled and failures >= TRIES_ONCE_CANCELLED and self.is_in_contact():
            return True
        return self._unwanted.wait(seconds) if seconds else self._unwanted.is_set()

    def is_in_contact(self) -> bool:
        return now_s() < last_contact_s(self.context.contact_file) + LATE_S

    def _keep_all(self, error: Exception) -> wire.Kept | None:
        (unsent := Tally()).add("its folder", f"{type(error).__name__}; the worker's log has the rest")
        return self.uploader().keep(unsent)
