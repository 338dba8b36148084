"""The folder `install` in a worker's home: its releases, and how they were installed.

A release is a virtual environment that is never changed by an upgrade, so a running job keeps its code.
"""

import fcntl
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpufleet.errors import UserError
from gpufleet.files import sync_folder, write_private


def python_of(release: Path) -> Path:
    return release / "bin" / "python"


class Installation:
    def __init__(self, home: Path) -> None:
        self.home = home
        self.folder = home / "install"
        self.releases = self.folder / "releases"
        self.link = self.folder / "current"

    @property
    def current(self) -> Path | None:
        return self.link.resolve() if self.link.exists() else None

    @property
    def own_release(self) -> Path | None:
        """The release that this process runs from, or None if gpufleet was installed in another way."""
        prefix = Path(sys.prefix).resolve()
        return prefix if prefix.parent == self.releases.resolve() else None

    def new_release(self) -> Path:
        return self.releases.resolve() / secrets.token_hex(4)

    def options(self) -> dict[str, Any]:
        """Return the installer's options as they were last given."""
        path = self.folder / "options.json"
        try:
            return dict(json.loads(path.read_text())) if path.exists() else {}
        except (ValueError, TypeError):
            raise UserError(f"{path} is damaged. Delete it, and run the installer again.") from None

    def save_options(self, options: dict[str, Any]) -> None:
        write_private(self.folder / "options.json", json.dumps(options, indent=2) + "\n")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other installers, and the removal of releases, out."""
        with open(os.open(self.folder / "lock", os.O_WRONLY | os.O_CREAT, 0o600), "w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(f"Another installer is at work in {self.folder}. Wait for it.") from None
            yield

    def switch_to(self, release: Path) -> None:
        staged = self.link.with_name("next")
        staged.unlink(missing_ok=True)
        staged.symlink_to(Path(self.releases.name, release.name))
        os.replace(staged, self.link)
        sync_folder(self.folder)

    def remove_unused(self, launches: set[str]) -> None:
        """Delete the releases that none of these launches, which are all that the host has, can be using."""
        for release in set(self.releases.resolve().iterdir()) - {self.current, self.own_release}:
            users = release / "launches.txt"
            # Only the launches that were there when it stopped being current can have started from it.
            if not users.exists():
                write_private(users, "\n".join(sorted(launches)))
            if launches.isdisjoint(users.read_text().split()):
                shutil.rmtree(release, ignore_errors=True)
