"""The Unix accounts that jobs run as."""

import os
import pwd
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from gpufleet.errors import UserError
from worker.settings import Settings


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


def look_up(name: str) -> Account:
    try:
        entry = pwd.getpwnam(name)
    except KeyError:
        raise UserError(f"This host has no account {name!r}. Create it with `useradd -m {name}`.") from None
    if entry.pw_uid == 0:
        raise UserError(f"The account {name!r} is root. Run jobs as an unprivileged account.")
    return Account(name, entry.pw_uid, entry.pw_gid, os.getgrouplist(name, entry.pw_gid), entry.pw_dir)


def account_for(owner: str, settings: Settings) -> Account | None:
    """Return the account that runs `owner`'s jobs, or None for the worker's own."""
    name = settings.user_map.get(owner, settings.run_as)
    return look_up(name) if name else None


def check_accounts(settings: Settings, home: Path) -> list[str]:
    """Refuse a set-up in which no job could run. Return warnings about lesser problems."""
    names = sorted({*settings.user_map.values(), *filter(None, [settings.run_as])})
    if names and os.geteuid() != 0:
        raise UserError("Only root can run jobs as another account. Start the worker as root.")
    warnings = []
    for account in map(look_up, names):
        home.chmod(0o711)
        if not may_enter(account, str(home)):
            raise UserError(
                f"The account {account.name} can't reach {home}. "
                "Give a --home outside private folders, such as /var/lib/gpufleet."
            )
        if not may_enter(account, sys.executable):
            warnings.append(
                f"The account {account.name} can't run {sys.executable}, so its adapter jobs will fail. "
                "Install gpufleet and its Python outside private folders."
            )
    return warnings


def may_enter(account: Account, path: str) -> bool:
    result = subprocess.run(
        ["test", "-x", path], user=account.uid, group=account.gid, extra_groups=account.groups
    )
    return result.returncode == 0
