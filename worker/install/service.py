"""Enrolling a newly installed worker, and starting it."""

import os
import pwd
import shlex
import shutil
import subprocess
from pathlib import Path

from gpufleet.errors import UserError
from worker.install.layout import Installation, python_of

UNIT = Path("/etc/systemd/system/gpufleet-worker.service")
JOBS_ACCOUNT = "fleet-jobs"


def has_systemd() -> bool:
    return os.geteuid() == 0 and Path("/run/systemd/system").is_dir()


def check_unit_is_ours(home: Path) -> None:
    if UNIT.exists() and not (home / "credential.json").exists():
        raise UserError(
            f"{UNIT} runs a worker with another home than {home}. Give that one with --home, "
            "or name a second unit with --write-unit."
        )


def check_home_is_ours(home: Path) -> None:
    """Refuse another account's worker, which would go on as this account, and its jobs with it."""
    if (home / "credential.json").exists() and (owner := home.stat().st_uid) != os.geteuid():
        raise UserError(
            f"The worker in {home} belongs to the account with id {owner}. Run this command as that account, "
            "with --write-unit FILE, and install that unit as root."
        )


def account_options(home: Path, given: list[str]) -> list[str]:
    """Return the options that keep a new root worker's jobs from running as root, and make their account."""
    is_chosen = any(word.partition("=")[0] in ("--run-as", "--user-map") for word in given)
    if os.geteuid() != 0 or is_chosen or (home / "settings.json").exists():
        return []
    if JOBS_ACCOUNT not in {entry.pw_name for entry in pwd.getpwall()}:
        _run(shutil.which("useradd") or "/usr/sbin/useradd", "--create-home", JOBS_ACCOUNT)
    return ["--run-as", JOBS_ACCOUNT]


def worker_command(installation: Installation) -> list[str]:
    """Return the command that starts whichever release is current."""
    return [
        str(python_of(installation.link)),
        "-P",
        "-m",
        "gpufleet",
        "worker",
        f"--home={installation.home}",
    ]


def enrol(installation: Installation, release: Path, options: list[str], unit: str) -> None:
    """Make a release the current one, and have it enrol and write its unit. If it can't, undo that."""
    previous = installation.current
    installation.switch_to(release)
    argv = [*worker_command(installation), *options, "--write-unit", unit]
    if subprocess.run(argv, stdout=subprocess.DEVNULL).returncode:
        if previous:
            installation.switch_to(previous)
        else:
            installation.link.unlink()
        shutil.rmtree(release)
        raise UserError("The worker could not enrol. Mend the above, and run this command again.")


def enrol_and_start(installation: Installation, release: Path, options: list[str]) -> None:
    """Enrol, and run the worker from its systemd unit. The jobs of a worker that it replaces go on."""
    before = UNIT.read_text() if UNIT.exists() else None
    if before is not None:
        _run("systemctl", "stop", UNIT.name)
    try:
        enrol(installation, release, options, str(UNIT))
    finally:
        if UNIT.exists():
            # A reload, which enabling implies, can take the cards from Docker's running containers.
            if UNIT.read_text() != before:
                _run("systemctl", "daemon-reload")
            _run("systemctl", "enable", "--no-reload", UNIT.name)
            _run("systemctl", "start", UNIT.name)


def _run(*argv: str) -> None:
    if subprocess.run(argv).returncode:
        raise UserError(f"`{shlex.join(argv)}` failed. Mend the above, and run this command again.")
