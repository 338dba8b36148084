"""The sync loop: report this host's state to the server, then make the host match the reply."""

import contextlib
import importlib.util
import logging
import socket
import threading
import time
from collections.abc import Iterator
from uuid import UUID

import tzlocal

import gpufleet
from gpufleet import hours, trainer_versions, wire
from gpufleet.connection import ApiError, Unreachable
from gpufleet.errors import UserError
from gpufleet.states import LaunchState
from worker.context import Context
from worker.devices import vram
from worker.environments.conda_program import conda_program
from worker.host import containment, model_cache
from worker.host.data_paths import DataPaths
from worker.launch import kept_files, staging, status_reports
from worker.launch.kept_files import KeptFiles
from worker.launch.runner import Launch
from worker.memory_estimator import Estimator
from worker.settings import inherited_environment
from worker.supervisor.folder import LaunchFolder, now_s, record_contact
from worker.supervisor.processes import Process
from worker.upgrades import Upgrader

log = logging.getLogger(__name__)
RETRY_S = 1.0
OUTPUT_POLL_S = 0.25
FACTS_EVERY_S = 15.0


class Refused(UserError):
    """The server won't have this worker, and trying again won't help."""


@contextlib.contextmanager
def _apart(launch: Launch) -> Iterator[None]:
    """Keep an error in handling one launch from the sync, which renews every lease on this host."""
    try:
        yield
    except Exception as error:
        launch.complain(error)


class Agent:
    def __init__(self, context: Context) -> None:
        self.context = context
        self._folder = context.home / "launches"
        self._folder.mkdir(mode=0o711, exist_ok=True)
        self._lock = threading.Lock()
        self._launches: dict[UUID, Launch] = {}
        for path in self._folder.glob("????????-????-????-????-????????????"):
            try:
                self._launches[UUID(path.name)] = Launch(context, UUID(path.name), LaunchFolder(path))
            except (OSError, ValueError) as error:
                log.warning("Can't read %s, so it is set aside: %s", path, error)
                path.rename(path.with_suffix(".damaged"))
        self._kept = KeptFiles(context)
        (context.home / "trash").mkdir(mode=0o700, exist_ok=True)
        self._wanted: dict[UUID, wire.Wanted] = {}
        self._interval_s, self._least_gap_s = RETRY_S, 0.0
        self._facts_sent: wire.HostFacts | None = None
        self._last_error = ""
        self._estimator = Estimator(context.settings, on_answer=context.wake.set)
        self._facts_due_s = 0.0
        self._data_paths = DataPaths()
        self._fingerprint_sent = status_reports.fingerprint([])
        self._upgrader = Upgrader(context)
        self._containers = context.engines.offered
        self._facts = self._read_facts()

    def try_server(self) -> None:
        """Sync once, and act on nothing. A new release must get through this before it replaces the old."""
        reading = self._read_host(self._snapshot())
        self.context.server.sync(wire.Sync(protocol=wire.PROTOCOL, facts=None, reading=reading, launches=[]))

    def connect(self) -> wire.SyncReply:
        """Wait until the server accepts this worker as its node, then resume the launches on disk."""
        while (reply := self._try_sync(act=False)) is None:
            time.sleep(RETRY_S)
        if not reply.takes_manifests:
            raise Refused("The server is older than this worker. Upgrade gpufleet on the server first.")
        self._facts = self._read_facts()
        for launch in self._snapshot():
            launch.begin()
        for path in self.context.home.glob("trash/*"):
            staging.remove_in_background(path)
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
                launch = Launch(self.context, launch_id, LaunchFolder(path))
                path.mkdir(mode=0o711, exist_ok=True)
            except OSError as error:
                log.warning("Can't take up launch %s: %s", launch_id, error)
                return
            self._launches[launch_id] = launch
        launch.begin()

    def find(self, launch_id: UUID) -> Launch | None:
        return self._launches.get(launch_id)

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
                for launch in launches:
                    launch.note_card(card)
        answers = self._estimator.answers()
        if now_s() > self._facts_due_s or self._facts_have_changed(reading):
            self._facts = self._read_facts()
            with contextlib.suppress(OSError):
                self._kept.expire()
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
        self._kept.fetch(reply.fetches)
        self._data_paths.want(reply.data_paths)
        record_contact(self.context.contact_file, sent_s)
        self._upgrader.want(reply.upgrade, [launch.id for launch in self._snapshot()])
        return reply

    def _facts_have_changed(self, reading: wire.HostReading) -> bool:
        # The server must hear of a new card, and that it has yet to be tried, in the same sync.
        has_real_cards = any(not card.simulated for card in reading.cards or ())
        return (
            self._data_paths.found != self._facts.data_paths
            or self._upgrader.result != self._facts.upgraded
            or self.context.engines.offered != self._containers
            or (has_real_cards and self.context.host.devices.training() != self._facts.training)
        )

    def _apply_reply(self, launches: list[Launch], reports: list[wire.LaunchReport], act: bool) -> None:
        for launch in launches:
            if launch.id not in self._wanted:
                with _apart(launch):
                    launch.discard()
        for launch, report in zip(launches, reports, strict=False):
            wanted = self._wanted.get(report.id)
            if wanted is None and report.state == LaunchState.ENDED:
                with _apart(launch):
                    self._forget(launch)
            elif wanted and status_reports.has_more_to_send(report, wanted):
                self.context.wake.set()
        for wanted in self._wanted.values():
            if act:
                self.launch(wanted.id)
            if known := self._launches.get(wanted.id):
                with _apart(known):
                    known.set_peer_losses(wanted.peer_losses)
                    known.set_time_limit(wanted.time_limit_s)
                    if wanted.stop:
                        known.stop(wanted.stop)

    def _forget(self, launch: Launch) -> None:
        """Delete an ended launch's folder, or keep it if it has files that were not sent."""
        with self._lock:
            del self._launches[launch.id]
            with contextlib.suppress(FileNotFoundError):
                if launch.kept:
                    job_id = launch.order.job_id if launch.order else 0
                    kept_files.keep(self.context.home, launch.folder, job_id, launch.kept.for_s)
                else:
                    staging.move_to_trash(self.context.home, launch.folder.path)

    def _read_host(self, launches: list[Launch]) -> wire.HostReading:
        alive: dict[Launch, Process] = {}
        for launch in launches:
            with _apart(launch):
                alive |= {launch: process} if not launch.ending and (process := launch.supervisor()) else {}
        return self.context.host.read(
            supervisors={process.pid: launch.id for launch, process in alive.items()},
            running={launch.id: launch.order for launch in alive if launch.order},
        )

    def _read_facts(self) -> wire.HostFacts:
        settings, self._facts_due_s = self.context.settings, now_s() + FACTS_EVERY_S
        containers = self._containers = self.context.engines.offered
        training = self.context.host.devices.training()
        return wire.HostFacts(
            hostname=socket.gethostname(),
            address=self.context.address,
            version=gpufleet.__version__,
            enforcement=containment.describe(self.context.cgroups),
            can_train=not training.problem,
            training=training,
            build=self._upgrader.build,
            takes_upgrades=self._upgrader.is_possible,
            upgraded=self._upgrader.result,
            keeps_workdir=True,
            trainer_version=trainer_versions.CURRENT,
            containers=containers.engine.name if containers.engine else "",
            containers_get_cards=containers.passes_cards,
            containers_problem=containers.problem,
            # The accounts that jobs run as may have a conda of their own.
            builds_conda=bool(settings.run_as or settings.user_map or conda_program(inherited_environment())),
            opens_tunnels=True,
            runs_tests=True,
            has_jupyter=bool(importlib.util.find_spec("jupyterlab")),
            models=model_cache.cached(settings),
            isolates_everyone=bool(settings.run_as),
            isolated_users=sorted(settings.user_map),
            data_paths=self._data_paths.found,
            time_zone=_time_zone(),
        )


def _time_zone() -> str:
    """Return the name of the host's time zone, or "" if it is set in a way that gives none."""
    try:
        return hours.zone_name(tzlocal.get_localzone_name() or "")
    except (LookupError, OSError, ValueError):
        return ""
