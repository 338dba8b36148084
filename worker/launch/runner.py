"""One launch on this host, from its claim until the server has its results.

Each step records itself in the launch's folder and is skipped if it is there already, so a restarted
worker simply runs every launch again from the top.
"""

import contextlib
import logging
import secrets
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
from worker import kinds
from worker.context import Context
from worker.environments import setup
from worker.host.accounts import Account, account_for
from worker.kinds.base import StagedLaunch
from worker.launch import admission, staging, supervision
from worker.launch.artifact_uploader import ArtifactUploader
from worker.launch.process_spec import ProcessSpec
from worker.launch.supervision import NotStarted
from worker.supervisor import processes
from worker.supervisor.folder import LaunchFolder

T = TypeVar("T")
log = logging.getLogger(__name__)
JOIN_TIMEOUT_S = 600.0


class Launch:
    def __init__(self, context: Context, launch_id: UUID, folder: LaunchFolder) -> None:
        self.context = context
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
        self._peer_losses: dict[str, dict[str, float]] = {}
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
            for folder in (self.folder, self.folder.setup):
                supervision.ask_to_stop(folder, self._stop)

    def discard(self) -> None:
        """Stop the launch and send none of its results, as the server no longer wants it."""
        self._unwanted.set()
        if not self.finished.is_set():
            self.stop(Reason.CANCELLED)

    def add_notice(self, key: str, text: str) -> None:
        if key not in self.notices:
            self.notices[key] = text
            self.context.wake.set()

    def set_peer_losses(self, peer_losses: dict[str, dict[str, float]]) -> None:
        if peer_losses != self._peer_losses:
            with contextlib.suppress(OSError):
                self.folder.write_peer_losses(peer_losses)
                self._peer_losses = peer_losses

    def supervisor(self) -> processes.Process | None:
        return supervision.supervisor_of(self.folder)

    def _run(self) -> None:
        while not self.finished.is_set():
            try:
                self.ending = self.ending or self._run_to_exit()
                self._deliver()
                self.finished.set()
            except Exception:
                log.exception("Launch %s hit an error; trying again.", self.id)
                time.sleep(5)
            self.context.wake.set()

    def _run_to_exit(self) -> dict[str, Any]:
        with supervision.lock(self.folder) as held:
            if not self.folder.has("started") and not self.folder.has("exit"):
                try:
                    supervision.spawn(self.folder, held, self._prepare().secrets)
                except NotStarted as refusal:
                    return self._record(refusal.ending)
        with self._uploader().uploading_in_background(), supervision.lock(self.folder):
            ending = self.folder.read("exit") or self._record(
                supervision.clean_up(self.folder, str(self.id), lambda why: setattr(self, "stuck", why))
            )
        if cgroup := supervision.cgroup_of(self.folder):
            cgroup.remove()
        return ending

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
            argv, cwd = self._stage(order, spec, account)
            process = ProcessSpec(self.context, self.folder, order, spec, account, self.add_notice, argv, cwd)
            process.set_up()
            cards = self._admit(order, spec)
            # A replacement has a rank past those of the first nodes, and waits for nobody.
            if order.nodes > 1 and order.rank < order.nodes:
                builds = spec.environment and spec.environment.needs_setup
                self._wait_for_peers(JOIN_TIMEOUT_S + (setup.TIME_LIMIT_S if builds else 0))
            self.folder.write("run", process.describe(cards), durable=False)
            self.folder.set_aside_space()
            return order
        except UserError as error:
            raise NotStarted(Reason.SETUP_FAILED, str(error)) from None
        except OSError as error:
            raise NotStarted(Reason.NODE_FAULT, f"The node could not set it up: {error}.") from None
        except NotStarted:
            raise
        except Exception as error:
            # Its text may quote the order, secrets and all.
            log.exception("Launch %s could not be set up.", self.id)
            why = f"The node could not set it up: {type(error).__name__}. Its worker's log has the rest."
            raise NotStarted(Reason.NODE_FAULT, why) from None

    def _stage(self, order: wire.Order, spec: JobSpec, account: Account | None) -> tuple[list[str], Path]:
        """Put the launch's files in its folder. Return its command line and working directory."""

        def fetch(sha256: str, target: Path) -> None:
            server, pause = self.context.server, self._interrupted.wait
            self._retrying(lambda: server.fetch(self.id, sha256, target, lambda: not pause(1)))

        base = LaunchFolder(self.folder.path.with_name(str(order.base_launch)))
        while order.base_launch and not base.has("started"):
            self._retrying(lambda: self._interrupted.wait(0.05))
        cwd = staging.stage(fetch, self.folder, order, spec)
        staged = StagedLaunch(order, spec, self.folder, base if order.base_launch else None, account, fetch)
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
        self.folder.write("order", order.model_dump(mode="json", exclude={"secrets"}), durable=False)
        return order

    def _retrying(self, call: Callable[[], T]) -> T:
        """Repeat `call` through a server outage, unless the launch is stopped meanwhile."""
        while not self._stop:
            try:
                return call()
            except Unreachable:
                self._interrupted.wait(1)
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

    def _uploader(self) -> ArtifactUploader:
        return ArtifactUploader(self.context, self.id, self.folder, self.job_uid, self._unwanted)

    def _deliver(self) -> None:
        assert self.ending
        if self.folder.has("started") and not self.folder.has("delivered"):
            if notice := self._uploader().deliver(with_checkpoint=self.ending["reason"] != Reason.COMPLETED):
                self.add_notice("files_kept", notice)
            with contextlib.suppress(OSError):
                self.folder.write("delivered", {}, durable=False)
