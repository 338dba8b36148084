"""Upgrading this worker to the server's code, while its jobs run on.

The new release is built beside the old one, which works on meanwhile. The worker then becomes a small
process that tries the new release against the server, and starts whichever of the two is to go on.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NoReturn
from uuid import UUID

from gpufleet import wire
from gpufleet.errors import UserError
from gpufleet.files import write_private
from worker.context import Context
from worker.install.layout import Installation, python_of
from worker.settings import starting_environment

log = logging.getLogger(__name__)
BUILD_TIMEOUT_S = 2 * 3600
TRIAL_TIMEOUT_S = 180
TIDY_EVERY_S = 60
_BUILD = "import sys; sys.path.insert(0, sys.argv[1]); import worker.install.main as m; m.build_upgrade()"
_INTERRUPTED = "The worker was stopped in the middle of it."


def start_release(release: Path, home: Path, options: dict[str, object] | None = None) -> NoReturn:
    python = str(python_of(release))
    os.execve(python, [python, "-P", "-m", "worker"], _environment(home, options or {}))


def leave_the_link(home: Path, options: dict[str, object]) -> None:
    """Start again by the release's own path if started by `current`, which jobs must not follow later."""
    if (release := Installation(home).own_release) and release != Path(sys.prefix):
        start_release(release, home, options)


class Upgrader:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._installation = installation = Installation(context.home)
        self._is_managed = installation.own_release is not None
        self.is_possible = self._is_managed and bool(installation.options().get("upgrades", True))
        self.build = (metadata.distribution("gpufleet").read_text("BUILD") or "") if self._is_managed else ""
        self.result = _read_result(installation)
        self._wanted = ""
        self._is_busy = False
        self._tidy_at_s = 0.0

    def want(self, upgrade_id: str, launches: Iterable[UUID]) -> None:
        """Begin the upgrade that the server names, unless it has ended. Another id stops one under way.

        Between upgrades, delete the releases that none of the host's `launches` needs any more.
        """
        self._wanted = upgrade_id
        if self._is_busy:
            return
        if upgrade_id and not (self.result and self.result.id == upgrade_id):
            self._is_busy = True
            threading.Thread(target=self._upgrade, args=[upgrade_id], name="upgrade", daemon=True).start()
        elif self._is_managed and time.monotonic() > self._tidy_at_s:
            self._is_busy, self._tidy_at_s = True, time.monotonic() + TIDY_EVERY_S
            threading.Thread(
                target=self._tidy, args=[set(map(str, launches))], name="tidy", daemon=True
            ).start()

    def _tidy(self, launches: set[str]) -> None:
        with contextlib.suppress(UserError, OSError), self._installation.locked():
            self._installation.remove_unused(launches)
        self._is_busy = False

    def _upgrade(self, upgrade_id: str) -> None:
        release = self._installation.new_release()
        try:
            if not self.is_possible:
                raise UserError("This worker takes no upgrades from the server.")
            with self._installation.locked():
                log.info("Installing the server's version of gpufleet.")
                _write_result(self._installation, wire.UpgradeResult(id=upgrade_id, problem=_INTERRUPTED))
                self._build(release, upgrade_id)
                log.info("Changing over to it. Running jobs go on.")
                argv = [
                    sys.executable,
                    "-P",
                    "-m",
                    __name__,
                    str(self._context.home),
                    str(release),
                    upgrade_id,
                ]
                os.execve(sys.executable, argv, starting_environment())
        except Exception as error:
            log.warning("The upgrade failed, so this worker stays: %s", error)
            shutil.rmtree(release, ignore_errors=True)
            self.result = wire.UpgradeResult(id=upgrade_id, problem=str(error) or repr(error))
            if self.is_possible:
                with contextlib.suppress(OSError):
                    _write_result(self._installation, self.result)
        self._is_busy = False
        self._context.wake.set()

    def _build(self, release: Path, upgrade_id: str) -> None:
        """Have the new wheel's own installer build the release."""
        record = self._installation.folder / "upgrade.log"
        with tempfile.TemporaryDirectory() as folder, open(record, "w") as output:
            record.chmod(0o600)
            wheels = [self._context.server.fetch_wheel(name, Path(folder)) for name in ("gpufleet", "pip")]
            builder = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _BUILD, *wheels, self._context.home, release],
                env=starting_environment(),
                stdout=output,
                stderr=output,
                process_group=0,
            )
            deadline_s = time.monotonic() + BUILD_TIMEOUT_S
            while builder.poll() is None and self._wanted == upgrade_id and time.monotonic() < deadline_s:
                time.sleep(0.1)
            if builder.poll() is None or self._wanted != upgrade_id:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(builder.pid, signal.SIGKILL)
                builder.wait()
                raise UserError("The install was cancelled, or took too long.")
        if builder.returncode:
            raise UserError(f"{_last_words(record.read_text(errors='replace'))} The whole log is {record}.")


def change_over(home: Path, release: Path, upgrade_id: str) -> NoReturn:
    """Try a new release, and make it current if it can sync with the server. Then start the current one."""
    installation = Installation(home)
    try:
        trial = subprocess.run(
            [python_of(release), "-P", "-m", "worker"],
            env=_environment(home, {"trial": True}),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TRIAL_TIMEOUT_S,
        )
        if trial.returncode:
            raise UserError(_last_words(trial.stderr, 1) or f"it ended with status {trial.returncode}")
        installation.switch_to(release)
        problem = ""
    except (UserError, OSError, subprocess.TimeoutExpired) as error:
        problem = f"The new worker did not start: {error}"
    with contextlib.suppress(OSError):
        _write_result(installation, wire.UpgradeResult(id=upgrade_id, problem=problem))
    start_release(installation.current or Path(sys.prefix), home)


def _environment(home: Path, options: dict[str, object]) -> dict[str, str]:
    given = json.dumps({"home": str(home), "settings": {}} | options)
    return starting_environment() | {"GPUFLEET_OPTIONS": given}


def _last_words(output: str, lines: int = 8) -> str:
    return " ".join(" ".join(output.strip().splitlines()[-lines:]).split())[-1500:]


def _read_result(installation: Installation) -> wire.UpgradeResult | None:
    try:
        return wire.UpgradeResult.model_validate_json((installation.folder / "upgrade.json").read_bytes())
    except (OSError, ValueError):
        return None


def _write_result(installation: Installation, result: wire.UpgradeResult) -> None:
    write_private(installation.folder / "upgrade.json", result.model_dump_json())


if __name__ == "__main__":
    change_over(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
