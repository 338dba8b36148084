"""The sync loop: say what this host has and does, then make it match the server's answer."""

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
from worker.context import Site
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
    def __init__(self, site: Site) -> None:
        self.site = site
        self._folder = site.home / "launches"
        self._folder.mkdir(mode=0o711, exist_ok=True)
        self._lock = threading.Lock()
        self._launches = {
            UUID(path.name): Launch(site, UUID(path.name), LaunchFolder(path))
            for path in self._folder.glob("????????-????-????-????-????????????")
        }
        self._wanted: dict[UUID, wire.Wanted] = {}
        self._interval_s, self._least_gap_s = RETRY_S, 0.0
        self._facts_told: wire.HostFacts | None = None
        self._trouble = ""
        self._estimator = Estimator(site.settings, on_answer=site.news.set)
        self._facts_due_s = 0.0
        self._told = status_reports.fingerprint([])
        self._facts = self._read_facts()

    def connect(self) -> wire.SyncReply:
        """Nothing is touched until the server has accepted this worker as the node that it claims to be."""
        while (reply := self._try_sync(act=False)) is None:
            time.sleep(RETRY_S)
        self._facts = self._read_facts()
        for launch in self._snapshot():
            launch.begin()
        staging.remove_tree(self.site.home / "trash")
        return reply

    def run(self) -> None:
        while True:
            self._wait(RETRY_S if self._try_sync() is None else self._interval_s)

    def launch(self, launch_id: UUID) -> None:
        """Safe to repeat: the folder is made once, and the server gives a launch to one folder alone."""
        with self._lock:
            if launch_id in self._launches:
                return
            path = self._folder / str(launch_id)
            try:
                path.mkdir(mode=0o711)
            except OSError as error:
                log.warning("Can't take up launch %s: %s", launch_id, error)
                return
            launch = self._launches[launch_id] = Launch(self.site, launch_id, LaunchFolder(path))
        launch.begin()

    def _snapshot(self) -> list[Launch]:
        with self._lock:
            return list(self._launches.values())

    def _wait(self, interval_s: float) -> None:
        deadline = time.monotonic() + interval_s
        while (left_s := deadline - time.monotonic()) > 0:
            if self.site.news.wait(min(left_s, OUTPUT_POLL_S if self._launches else RETRY_S)):
                return
            (states, sizes), waited_s = status_reports.fingerprint(self._snapshot()), interval_s - left_s
            has_output = sizes != self._told[1] and waited_s + OUTPUT_POLL_S >= self._least_gap_s
            if not self._trouble and (has_output or states != self._told[0]):
                return

    def _try_sync(self, act: bool = True) -> wire.SyncReply | None:
        try:
            reply = self._sync(act)
        except Exception as error:
            if isinstance(error, ApiError) and error.status in (401, 403):
                raise Refused(str(error)) from None
            if str(error) != self._trouble:
                expected = isinstance(error, ApiError | Unreachable)
                log.warning("%s Jobs keep running; trying again.", error, exc_info=not expected)
            self._trouble = str(error) or repr(error)
            return None
        if self._trouble:
            log.info("In contact with the server again.")
            self._trouble = ""
        return reply

    def _sync(self, act: bool) -> wire.SyncReply:
        self.site.news.clear()
        launches = self._snapshot()
        self._told = status_reports.fingerprint(launches)
        told = status_reports.report_all(launches, self._wanted) if act else []
        reading = self._read_host(launches)
        if act:
            for card in reading.cards or []:
                vram.watch(card, launches)
        answers = self._estimator.answers()
        if now_s() > self._facts_due_s:
            self._facts = self._read_facts()
        # The lease counts from before the request, so it ends here no later than the server thinks.
        sent_s = now_s()
        facts, self._facts_told = None if self._facts is self._facts_told else self._facts, None
        reply = self.site.server.sync(
            wire.Sync(protocol=wire.PROTOCOL, facts=facts, reading=reading, launches=told, answers=answers)
        )
        self._interval_s, self._least_gap_s, self._facts_told = (
            reply.interval_s,
            reply.least_gap_s,
            self._facts,
        )
        self._wanted = {wanted.id: wanted for wanted in reply.launches}
        self._obey(launches, told, act)
        self._estimator.want(reply.estimate_requests)
        record_contact(self.site.contact_file, sent_s)
        return reply

    def _obey(self, launches: list[Launch], told: list[wire.LaunchReport], act: bool) -> None:
        for launch in launches:
            if launch.id not in self._wanted:
                launch.disown()
        for report in told:
            wanted = self._wanted.get(report.id)
            if wanted is None and report.state == LaunchState.ENDED:
                self._forget(report.id)
            elif wanted and status_reports.has_more_to_send(report, wanted):
                self.site.news.set()
        for wanted in self._wanted.values():
            if act:
                self.launch(wanted.id)
            if known := self._launches.get(wanted.id):
                known.tell_of(wanted.peer_losses)
                if wanted.stop:
                    known.stop(wanted.stop)

    def _forget(self, launch_id: UUID) -> None:
        """The folder goes in one step, so that a crash can't leave half a launch to be run again."""
        trash = self.site.home / "trash" / f"{launch_id}.{time.time_ns()}"
        trash.parent.mkdir(mode=0o700, exist_ok=True)
        with self._lock:
            self._launches[launch_id].folder.path.rename(trash)
            del self._launches[launch_id]
        threading.Thread(target=staging.remove_tree, args=[trash], daemon=True).start()

    def _read_host(self, launches: list[Launch]) -> wire.HostReading:
        alive = {
            launch: process for launch in launches if not launch.ending and (process := launch.supervisor())
        }
        return self.site.host.read(
            supervisors={process.pid: launch.id for launch, process in alive.items()},
            running={launch.id: launch.order for launch in alive if launch.order},
        )

    def _read_facts(self) -> wire.HostFacts:
        settings, self._facts_due_s = self.site.settings, now_s() + FACTS_EVERY_S
        return wire.HostFacts(
            hostname=socket.gethostname(),
            address=self.site.address,
            version=gpufleet.__version__,
            enforcement=containment.describe(self.site.cgroups),
            can_train=all(importlib.util.find_spec(name) for name in ("torch", "transformers", "peft")),
            trainer_version=trainer_versions.CURRENT,
            containers=Path(containers.engine() or "").name,
            models=model_cache.cached(settings),
            isolates_everyone=bool(settings.run_as),
            isolated_users=sorted(settings.user_map),
        )
