"""Finding out which cards torch can train on, by running a kernel on each, away from the heartbeat."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from gpufleet import torch_builds
from gpufleet.errors import UserError
from gpufleet.files import write_private
from gpufleet.wire import CardReading, Training
from worker.devices.base import Cards, installed_trainer
from worker.devices.nvidia.kernel_child import CARD_TIMEOUT_S
from worker.host.accounts import look_up
from worker.launch import env_vars
from worker.supervisor.processes import boot_id

IMPORT_TIMEOUT_S = 300
RETRY_BUSY_S, RETRY_FAILED_S = 30.0, 600.0
# A CUDA context takes a few hundred MiB, which must not be the end of a job on that card.
ROOM_MB = 1536


class Verdict(BaseModel):
    problem: str
    setup: str
    """What it was tried with: the installed packages, the driver and the boot."""


class Findings(BaseModel):
    torch: str = ""
    cuda: str = ""
    problem: str = ""
    """Why torch can't be imported."""
    cards: dict[str, Verdict] = {}


class KernelProbe:
    def __init__(self, file: Path | None = None, account: str | None = None) -> None:
        """`file` keeps the findings over a restart. `account` is the one that jobs run as."""
        self._file, self._account = file, account
        self._findings = Findings()
        with contextlib.suppress(OSError, ValueError):
            self._findings = Findings.model_validate_json(file.read_bytes() if file else "{}")
        self._tried: dict[str, tuple[str, float]] = {}
        self._is_running = False
        self._sessions: set[int] = set()

    def status(self, found: Cards) -> Training:
        """Return what is known, and start to try the cards that are due. An old verdict stands meanwhile."""
        if (installed := installed_trainer()).problem or not found.cards:
            return installed
        setup = _setup(found)
        due = [card.uuid for card in found.cards if self._is_due(card, setup)]
        if due and not self._is_running:
            self._is_running = True
            threading.Thread(
                target=self._try_in_background, args=[due, setup], name="probe", daemon=True
            ).start()
        return self._describe(found)

    def run(self, found: Cards) -> Training:
        """Try torch, and every card that has room, now."""
        setup = _setup(found)
        self._try([card.uuid for card in found.cards or () if self._is_due(card, setup)], setup)
        return self._describe(found)

    def without_own_use(self, card: CardReading) -> CardReading:
        """Leave the probe out of a reading, or it would pass for someone else's use of the card."""
        ours = [one for one in card.processes if self._sessions and _session_of(one.pid) in self._sessions]
        if not ours:
            return card
        used_mb = card.vram_used_mb and max(0, card.vram_used_mb - sum(one.vram_mb or 0 for one in ours))
        others = [one for one in card.processes if one not in ours]
        return card.model_copy(update={"processes": others, "vram_used_mb": used_mb})

    def _is_due(self, card: CardReading, setup: str) -> bool:
        total_mb, verdict = card.vram_total_mb or 0, self._findings.cards.get(card.uuid)
        if card.problem or not card.uuid or total_mb - (card.vram_used_mb or 0) < min(ROOM_MB, total_mb / 2):
            return False
        is_current = verdict is not None and verdict.setup == setup
        if verdict and is_current and not verdict.problem:
            return False
        tried_with, tried_s = self._tried.get(card.uuid, ("", 0.0))
        return tried_with != setup or time.monotonic() > tried_s + (
            RETRY_FAILED_S if is_current else RETRY_BUSY_S
        )

    def _try_in_background(self, uuids: list[str], setup: str) -> None:
        try:
            self._try(uuids, setup)
            if self._file:
                with contextlib.suppress(OSError):
                    write_private(self._file, self._findings.model_dump_json())
        finally:
            self._is_running = False

    def _try(self, uuids: list[str], setup: str) -> None:
        self._tried |= dict.fromkeys(uuids, (setup, time.monotonic()))
        about, *results = self._ask_child(uuids) or [{"problem": "it crashes or hangs"}]
        answered = {result["uuid"]: result for result in results}
        verdicts = dict(self._findings.cards)
        for uuid in uuids:
            result = answered.get(uuid, {"problem": "it hangs on a kernel"})
            if not result.get("busy"):
                verdicts[uuid] = Verdict(problem=result["problem"], setup=setup)
        self._findings = Findings(**about, cards=verdicts)

    def _ask_child(self, uuids: list[str]) -> list[dict[str, Any]]:
        try:
            account = look_up(self._account) if self._account else None
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", "worker.devices.nvidia.kernel_child", *uuids],
                env=env_vars.of_account(account) | {"OMP_NUM_THREADS": "1"},
                user=account.uid if account else None,
                group=account.gid if account else None,
                extra_groups=account.groups if account else None,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except (OSError, UserError) as error:
            return [{"problem": f"{sys.executable} can't be run as the jobs' account ({error})"}]
        self._sessions = {child.pid}
        try:
            output = child.communicate(timeout=IMPORT_TIMEOUT_S + CARD_TIMEOUT_S * len(uuids))[0]
        except subprocess.TimeoutExpired as late:
            os.killpg(child.pid, signal.SIGKILL)
            output = late.output or b""
        self._sessions = set()
        return [json.loads(line) for line in output.splitlines() if line.startswith(b'{"')]

    def _describe(self, found: Cards) -> Training:
        findings, cards = (
            self._findings,
            [card for card in found.cards or () if card.uuid and not card.problem],
        )
        capabilities = [card.compute_capability for card in cards if card.compute_capability]
        uv = [sys.executable, "-m", "uv"]
        if findings.problem:
            build = torch_builds.choose(found.driver, capabilities)
            line = torch_builds.install_line(build.name if build else torch_builds.CPU, uv=uv)
            return Training(
                problem=f"torch can't be imported: {findings.problem}", remedy=f"Reinstall it: {line}"
            )
        failed = {
            card.uuid: f"torch {findings.torch} fails there: {verdict.problem}"
            for card in cards
            if (verdict := findings.cards.get(card.uuid)) and verdict.problem
        }
        untried = [card.uuid for card in cards if card.uuid not in findings.cards]
        remedy = torch_builds.advice(found.driver, capabilities, findings.cuda, uv) if failed else ""
        return Training(torch=findings.torch, cards=failed, untried=untried, remedy=remedy)


def _setup(found: Cards) -> str:
    """Return a text that changes with any install beside torch, with the driver, and at each boot."""
    spec = importlib.util.find_spec("torch")
    origin = Path(spec.origin if spec and spec.origin else "/")
    with contextlib.suppress(OSError):
        changed = [path.stat().st_mtime_ns for path in (origin, origin.parent.parent)]
        return f"{origin} {changed} {found.driver} {boot_id()}"
    return "being installed"


def _session_of(pid: int | None) -> int | None:
    try:
        return os.getsid(pid) if pid else None
    except OSError:
        return None
