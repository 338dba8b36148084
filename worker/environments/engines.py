"""Choosing the container engine for an account, by starting an empty container in each that is installed."""

import contextlib
import logging
import os
import resource
import shutil
import subprocess
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from gpufleet.errors import UserError
from worker.devices.base import DeviceProvider
from worker.host.accounts import Account

log = logging.getLogger(__name__)
CALL_TIMEOUT_S = 120
RETRY_S = (15.0, 600.0)
"""How soon a trial that found a problem is repeated: at first, and at the latest."""
NO_CGROUP = "--cgroups=disabled"
# Podman's default manager prints warnings without a login session, and leaves our cgroup with one.
_STAY_IN_THE_CGROUP = "--cgroup-manager=cgroupfs"
# An empty image has no program but the init that the engine adds, so that one is asked for its version.
_ITS_OWN_INIT = ("/proc/self/exe", "--version")
_EMPTY_TAR = bytes(1024)
_LIMITS = {
    "memlock": resource.RLIMIT_MEMLOCK,
    "nofile": resource.RLIMIT_NOFILE,
    "nproc": resource.RLIMIT_NPROC,
}
_FOR_CARDS = {
    "docker": "Install the NVIDIA Container Toolkit, and restart Docker.",
    "podman": "That takes Podman 4.1 or later, and a CDI file that it can read, from "
    "`nvidia-ctk cdi generate`. Or install Docker and the NVIDIA Container Toolkit.",
}


@dataclass(frozen=True)
class Engine:
    program: str
    options: tuple[str, ...] = ()
    """The options of `run` that not every set-up takes, and this one does."""

    @property
    def name(self) -> str:
        return Path(self.program).name

    @property
    def enforces_limits(self) -> bool:
        """Whether the engine holds a container to its RAM and CPUs. If not, the job's supervisor does."""
        return NO_CGROUP not in self.options

    @property
    def global_options(self) -> list[str]:
        return [] if self.enforces_limits else [_STAY_IN_THE_CGROUP]

    def run_words(self, account: Account | None, cpus: float, ram_mb: int | None) -> list[str]:
        """Return the start of a command line that runs a container as the account, with its groups."""
        words = [self.program, *self.global_options, "run", "--rm", "--init", "--network=host", "--ipc=host"]
        words += ["--entrypoint=", *self.options]
        if self.enforces_limits:
            words += [f"--cpus={cpus:g}", *[f"--memory={ram_mb}m", f"--memory-swap={ram_mb}m"] * bool(ram_mb)]
        uid, gid, groups = ids_of(account)
        if self.name == "docker":
            return [*words, f"--user={uid}:{gid}", *(f"--group-add={group}" for group in groups)]
        # The annotation is what `--group-add=keep-groups` stands for, which Podman 3.0 lacks.
        return words + ["--userns=keep-id", "--annotation=run.oci.keep_original_groups=1"] * bool(uid)


@dataclass(frozen=True)
class Finding:
    engine: Engine | None = None
    passes_cards: bool = True
    problem: str = ""


class _Failed(Exception):
    pass


def ids_of(account: Account | None) -> tuple[int, int, list[int]]:
    """Return the user, group and further groups of an account, or of the worker's own."""
    if account:
        return account.uid, account.gid, account.groups
    return os.getuid(), os.getgid(), os.getgroups()


def installed(choice: str) -> list[Engine]:
    """List the engines that `--containers` allows. Podman, which needs no rights, comes first."""
    has_daemon = os.environ.get("DOCKER_HOST") or os.path.exists("/var/run/docker.sock")
    names = {"auto": ["podman", "docker"] if has_daemon else ["podman"], "off": []}.get(choice, [choice])
    return [Engine(program) for name in names if (program := shutil.which(name))]


def find_engine(
    choice: str, account: Account | None, env: dict[str, str], devices: DeviceProvider
) -> Finding:
    """Return the first engine that works and can pass a card, or else the first that works."""
    candidates = installed(choice)
    if not candidates and choice not in ("auto", "off"):
        return Finding(problem=f"{choice.title()} is not installed. Install it, or change --containers.")
    cards = [card for card in devices.read().cards or [] if not card.problem][:1] if candidates else []
    findings = []
    for engine in candidates:
        findings.append(_Trial(engine, account, env).run(devices.container_arguments(engine.name, cards)))
        if not findings[-1].problem:
            return findings[-1]
    best = next((finding for finding in findings if finding.engine), Finding())
    # An admin who names the engine may know better than a trial in an empty image.
    passes_cards = best.passes_cards or choice != "auto"
    return Finding(best.engine, passes_cards, " ".join(finding.problem for finding in findings))


@dataclass(frozen=True)
class _Trial:
    engine: Engine
    account: Account | None
    env: dict[str, str]

    def run(self, card_arguments: list[str]) -> Finding:
        image, title = f"localhost/gpufleet-trial-{uuid.uuid4().hex[:12]}", self.engine.name.title()
        try:
            self._call(self.engine.program, "import", "-", image, stdin=_EMPTY_TAR)
            engine = self._with_options(image)
            if card_arguments and (said := self._error(engine, image, card_arguments)):
                problem = f"{title} can't pass cards ({said}). {_FOR_CARDS[engine.name]}"
                return Finding(engine, passes_cards=False, problem=problem)
            return Finding(engine)
        except _Failed as error:
            who = self.account.name if self.account else "the worker's account"
            return Finding(problem=f"{title} can't start a container as {who} ({error}).")
        finally:
            with contextlib.suppress(_Failed):
                self._call(self.engine.program, "rmi", image)

    def _with_options(self, image: str) -> Engine:
        """Return the engine with as many of the wanted options as it takes. Raise if it starts nothing."""
        # A container gets the limits that a job on the host inherits. A rootless daemon may have lower ones.
        wanted = [f"--ulimit={name}={resource.getrlimit(kind)[1]}" for name, kind in _LIMITS.items()]
        # Rootless Podman ignores --memory and --cpus without a login session. Only crun takes this option.
        wanted += [NO_CGROUP] * (self.engine.name == "podman" and ids_of(self.account)[0] != 0)
        if not self._error(engine := replace(self.engine, options=tuple(wanted)), image):
            return engine
        if said := self._error(self.engine, image):
            raise _Failed(said)
        taken = (one for one in wanted if not self._error(replace(self.engine, options=(one,)), image))
        return replace(self.engine, options=tuple(taken))

    def _error(self, engine: Engine, image: str, more: list[str] | None = None) -> str:
        try:
            self._call(*engine.run_words(self.account, 0.5, 256), *more or [], image, *_ITS_OWN_INIT)
        except _Failed as error:
            return str(error)
        return ""

    def _call(self, *argv: str, stdin: bytes = b"") -> None:
        account = self.account
        try:
            result = subprocess.run(
                argv,
                input=stdin,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=self.env,
                cwd="/",
                timeout=CALL_TIMEOUT_S,
                user=account.uid if account else None,
                group=account.gid if account else None,
                extra_groups=account.groups if account else None,
            )
        except subprocess.TimeoutExpired:
            raise _Failed(f"no answer in {CALL_TIMEOUT_S} s") from None
        except OSError as error:
            raise _Failed(error.strerror) from None
        if result.returncode:
            lines = result.stderr.decode(errors="replace").splitlines()
            said = [line.strip() for line in lines if "level=warn" not in line and "--help" not in line]
            raise _Failed(" ".join(filter(None, said))[-400:].rstrip(".") or f"status {result.returncode}")


class Engines:
    """The findings for this worker's accounts. One with a problem is not kept, as an admin may mend it."""

    def __init__(self, choice: str, try_as: Callable[[Account | None], Finding]) -> None:
        self._try_as = try_as
        self._lock = threading.Lock()
        self._sound: dict[str | None, Finding] = {}
        # Until the first trial ends, so that a restart turns no job away.
        self.offered = Finding(next(iter(installed(choice)), None))

    def keep_trying(self, account: Account | None) -> None:
        """Set what the node offers, and go on while there is a problem: a daemon may start after us."""
        pause_s = RETRY_S[0]
        while True:
            earlier, self.offered = self.offered, self._finding(account)
            if not self.offered.problem:
                return
            if not earlier.problem:
                log.warning("%s", self.offered.problem)
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, RETRY_S[1])

    def engine_for(self, account: Account | None, needs_cards: bool) -> Engine:
        finding = self._finding(account)
        if finding.engine is None or (needs_cards and not finding.passes_cards):
            raise UserError(finding.problem or "This node runs no containers. Name another environment.")
        return finding.engine

    def _finding(self, account: Account | None) -> Finding:
        name = account.name if account else None
        if finding := self._sound.get(name):
            return finding
        with self._lock:
            finding = self._sound.get(name) or self._try_as(account)
            if finding.engine and not finding.problem:
                self._sound[name] = finding
            return finding
