"""The installer's command line. The server's install.py calls it, and so does a worker that upgrades."""

import argparse
import dataclasses
import os
import re
import shlex
import sys
from pathlib import Path
from typing import Any

from gpufleet.errors import UserError
from gpufleet.files import data_folder, write_private
from worker.install import release, service
from worker.install.layout import Installation

ROOTS_HOME = Path("/var/lib/gpufleet-worker")
_KEPT_VARIABLES = re.compile(r"(UV|PIP)_\w+|SSL_CERT_(FILE|DIR)|(?i:(https?|all|no)_proxy)")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="install.py",
        allow_abbrev=False,
        description="Install gpufleet's worker, enrol it and start it. Options are remembered for upgrades; "
        "an empty value clears one. Any other option goes to `gpufleet worker`.",
    )
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--home", type=Path, help=f"Where the worker and its state go. For root, {ROOTS_HOME}.")
    add("--torch", type=_build, help="auto, a build such as cu126 or cpu, default (the index's), or none.")
    add("--index-url", metavar="URL", help="A mirror of the package index.")
    add("--torch-index-url", metavar="URL", help="A mirror of torch's index; {build} is filled in.")
    add("--wheels", metavar="DIR", type=_folder, help="A folder of wheels, in place of the index.")
    add("--python", metavar="PATH", type=_python, help="The Python, 3.11 or later, that the worker runs on.")
    add("--with", metavar="PACKAGE", dest="packages", action="append", help="Install this too.")
    add("--notebook", action=switch, help="Whether to install JupyterLab.")
    add("--upgrades", action=switch, help="Whether the server's admins may upgrade this worker.")
    add("--foreground", action="store_true", help="Run the worker here, and not from a systemd unit.")
    add("--write-unit", metavar="PATH", help="Write the systemd unit there, and start nothing.")
    return parser


def _build(text: str) -> str:
    if not re.fullmatch(r"auto|default|none|cpu|cu\d+|", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, default, none, cpu or a build like cu126")
    return text or release.AUTO


def _folder(text: str) -> str:
    if text and not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return text and os.path.abspath(text)


def _python(text: str) -> str:
    return os.path.abspath(text) if "/" in text else text


def _options(installation: Installation, given: dict[str, Any]) -> release.Options:
    names = {one.name for one in dataclasses.fields(release.Options)}
    merged = installation.options() | {key: value for key, value in given.items() if value is not None}
    return release.Options(**{key: value for key, value in merged.items() if key in names})


def install(wheel: Path, pip_wheel: Path, certificate: str, argv: list[str]) -> list[str]:
    """Install and enrol. Return the command that the caller is to become, if no unit runs the worker."""
    given, for_worker = _parser().parse_known_args(argv)
    home = (given.home or (ROOTS_HOME if os.geteuid() == 0 else data_folder("worker"))).expanduser().resolve()
    installation = Installation(home)
    uses_systemd = service.has_systemd() and not (given.foreground or given.write_unit)
    if uses_systemd:
        service.check_unit_is_ours(home)
    service.check_home_is_ours(home)
    os.umask(0o022)
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        installation.releases.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Can't use {home} ({error.strerror}). Give another --home.") from None
    variables = {name: value for name, value in os.environ.items() if _KEPT_VARIABLES.fullmatch(name)}
    options = _options(installation, vars(given) | {"variables": variables})
    with installation.locked():
        release.build(installation, new := installation.new_release(), wheel, pip_wheel, options)
        installation.save_options(dataclasses.asdict(options))
        if certificate:
            write_private(home / "server.pem", certificate)
            for_worker += ["--ca-cert", str(home / "server.pem")]
        for_worker += service.account_options(home, for_worker)
        if uses_systemd:
            service.enrol_and_start(installation, new, for_worker)
        else:
            service.enrol(installation, new, for_worker, given.write_unit or "-")
    print(
        f"Installed and enrolled. To check this host: {installation.link}/bin/gpufleet doctor --home {home}"
    )
    command = service.worker_command(installation)
    if uses_systemd:
        print(f"The worker runs, and starts at boot. Its log: journalctl -u {service.UNIT.stem}")
    elif given.write_unit:
        print(f"Wrote the unit to {given.write_unit}. Start it with systemctl enable --now.")
    else:
        print(f"The worker runs here until you stop it. To start it again: {shlex.join(command)}")
        return command
    return []


def build_upgrade() -> None:
    """Build a release beside the running one. Older workers call this, so its arguments may not change."""
    wheel, pip_wheel, home, target = map(Path, sys.argv[1:5])
    installation = Installation(home)
    try:
        release.build(installation, target, wheel, pip_wheel, _options(installation, {}))
    except (UserError, OSError) as error:
        sys.exit(str(error))
