"""The sync loop: report this host's state to the server, then make the host match the reply."""

import importlib.util
import logging
import socket
import threading
import time
from pathlib import Path
from uuid import UUID

import gpufleet
from gpufleet import trainer_versions, wire
from gpufleet.connection import ApiError, Unreachable
from gpufleet.errors import UserError
from gpufleet.states import LaunchState
from worker.context import Context
from worker.devices import vram
from worker.environments import containers
from worker.host import containment, model_cache
from worker.launch import staging, status_reports
from worker.launch.runner import Launch
from worker.memory_estimator import Estimator
from worker.supervisor.folder import LaunchFolder, now_s, record_contact

log = logging.getLogger(__name__)
RETRY_S = 1.0
OUTPUT_POLL_S = 0.25
FACTS_EVERY_S = 15.0


class Refused(UserError):
    """The server won't have this worker, and trying again won't help."""


class Agent:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._folder = context.home / "launches"
        self._folder.mkdir(mode=0o711, exist_ok=True)
        self._lock = threading.Lock()
        self._launches = {
            UUID(path.name): Launch(context, UUID(path.name), LaunchFolder(path))
            for path in self._folder.glob("????????-????-????-????-????????????")
        }
        self._wanted: dict[UUID, wire.Wanted] = {}
        self._interval_s, self._least_gap_s = RETRY_S, 0.0
        self._facts_sent: wire.HostFacts | None = None
        self._last_error = ""
        self._estimator = Estimator(context.settings, on_answer=context.wake.set)
        self._facts_due_s = 0.0
        self._fingerprint_sent = status_reports.fingerprint([])
        self._facts = self._read_facts()

    def connect(self) -> wire.SyncReply:
        """Wait until the server accepts this worker as its node, then resume the launches on disk."""
        while (reply := self._try_sync(act=False)) is None:
            time.sleep(RETRY_S)
        self._facts = self._read_facts()
        for launch in self._snapshot():
            launch.begin()
        staging.remove_tree(self.context.home / "trash")
        return reply

    def run(self) -> None:
        while True:
            self._wait(RETRY_S if self._try_sync() is None else self._interval_s)

    def launch(self, launch_id: UUID) -> None:
        """Start a launch, unless it is known here. The server gives a launch to only one folder."""
        with self._lock:
            if launch_id in self._launches:
                return
            path = self._folder / str(launch_id)
            try:
                path.mkdir(mode=0o711)
            except OSError as error:
                log.warning("Can't take up launch %s: %s", launch_id, error)
                return
            launch = self._launches[launch_id] = Launch(self.context, launch_id, LaunchFolder(path))
        launch.begin()

    def _snapshot(self) -> list[Launch]:
        with self._lock:
            return list(self._launches.values())

    def _wait(self, interval_s: float) -> None:
        deadline = time.monotonic() + interval_s
        while (left_s := deadline - time.monotonic()) > 0:
            if self.context.wake.wait(min(left_s, OUTPUT_POLL_S if self._launches else RETRY_S)):
                return
            (states, sizes), waited_s = status_reports.fingerprint(self._snapshot()), interval_s - left_s
            has_output = sizes != self._fingerprint_sent[1] and waited_s + OUTPUT_POLL_S >= self._least_gap_s
            if not self._last_error and (has_output or states != self._fingerprint_sent[0]):
                return

    def _try_sync(self, act: bool = True) -> wire.SyncReply | None:
        try:
            reply = self._sync(act)
        except Exception as error:
            if isinstance(error, ApiError) and error.status in (401, 403):
                raise Refused(str(error)) from None
            if str(error) != self._last_error:
                expected = isinstance(error, ApiError | Unreachable)
                log.warning("%s Jobs keep running; trying again.", error, exc_info=not expected)
            self._last_error = str(error) or repr(error)
            return None
        if self._last_error:
            log.info("In contact with the server again.")
            self._last_error = ""
        return reply

    def _sync(self, act: bool) -> wire.SyncReply:
        self.context.wake.clear()
        launches = self._snapshot()
        self._fingerprint_sent = status_reports.fingerprint(launches)
        reports = status_reports.report_all(launches, self._wanted) if act else []
        reading = self._read_host(launches)
        if act:
            for card in reading.cards or []:
                vram.watch(card, launches)
        answers = self._estimator.answers()
        if now_s() > self._facts_due_s:
            self._facts = self._read_facts()
        # The lease counts from before the request, so it ends here no later than the server thinks.
        sent_s = now_s()
        facts, self._facts_sent = None if self._facts is self._facts_sent else self._facts, None
        reply = self.context.server.sync(
            wire.Sync(protocol=wire.PROTOCOL, facts=facts, reading=reading, launches=reports, answers=answers)
        )
        self._interval_s, self._least_gap_s = reply.interval_s, reply.least_gap_s
        self._facts_sent = self._facts
        self._wanted = {wanted.id: wanted for wanted in reply.launches}
        self._apply_reply(launches, reports, act)
        self._estimator.want(reply.estimate_requests)
        record_contact(self.context.contact_file, sent_s)
        return reply

    def _apply_reply(self, launches: list[Launch], reports: list[wire.LaunchReport], act: bool) -> None:
        for launch in launches:
            if launch.id not in self._wanted:
                launch.discard()
        for report in reports:
            wanted = self._wanted.get(report.id)
            if wanted is None and report.state == LaunchState.ENDED:
                self._forget(report.id)
            elif wanted and status_reports.has_more_to_send(report, wanted):
                self.context.wake.set()
        for wanted in self._wanted.values():
            if act:
                self.launch(wanted.id)
            if known := self._launches.get(wanted.id):
                known.set_peer_losses(wanted.peer_losses)
                if wanted.stop:
                    known.stop(wanted.stop)

    def _forget(self, launch_id: UUID) -> None:
        """Delete a launch's folder, by a rename first, so that a crash can't leave half a launch to rerun."""
        trash = self.context.home / "trash" / f"{launch_id}.{time.time_ns()}"
        trash.parent.mkdir(mode=0o700, exist_ok=True)
        with self._lock:
            self._launches[launch_id].folder.path.rename(trash)
            del self._launches[launch_id]
        threading.Thread(target=staging.remove_tree, args=[trash], daemon=True).start()

    def _read_host(self, launches: list[Launch]) -> wire.HostReading:
        alive = {
            launch: process for launch in launches if not launch.ending and (process := launch.supervisor())
        }
        return self.context.host.read(
            supervisors={process.pid: launch.id for launch, process in alive.items()},
            running={launch.id: launch.order for launch in alive if launch.order},
        )

    def _read_facts(self) -> wire.HostFacts:
        settings, self._facts_due_s = self.context.settings, now_s() + FACTS_EVERY_S
        return wire.HostFacts(
            hostname=socket.gethostname(),
            address=self.context.address,
            version=gpufleet.__version__,
            enforcement=containment.describe(self.context.cgroups),
            can_train=all(importlib.util.find_spec(name) for name in ("torch", "transformers", "peft")),
            trainer_version=trainer_versions.CURRENT,
            containers=Path(containers.engine() or "").name,
            models=model_cache.cached(settings),
            isolates_everyone=bool(settings.run_as),
            isolated_users=sorted(settings.user_map),
        )
