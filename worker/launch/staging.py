"""Putting a job's code, data and checkpoint in its folder."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from gpufleet.errors import UserError
from gpufleet.files import relative_parts
from gpufleet.spec import JobSpec, upload_digest
from gpufleet.wire import Order
from worker.host.accounts import Account
from worker.launch.archives import unpack
from worker.supervisor.folder import LaunchFolder

Fetch = Callable[[str, Path], None]
"""Downloads the file with a SHA-256 to a path."""


def stage(fetch: Fetch, folder: LaunchFolder, order: Order, spec: JobSpec) -> Path:
    """Fill the launch's work folder afresh, even after a crash. Return the job's working directory."""
    remove_tree(folder.work)
    folder.work.mkdir(mode=0o700)
    for path in (folder.code, folder.data, folder.output, folder.checkpoint):
        path.mkdir(mode=0o700)
    folder.metrics.touch(mode=0o600)
    if not order.base_launch and (digest := upload_digest(spec.code)):
        archive = folder.data / "code.tar"
        fetch(digest, archive)
        unpack(archive, folder.code)
        archive.unlink()
    for file in order.files:
        fetch(file.sha256, folder.work.joinpath(*relative_parts(file.path)))
    if spec.workdir and not os.path.isdir(spec.workdir):
        raise UserError(
            f"workdir {spec.workdir} is no folder on this node. Pin a node that has it, or use code."
        )
    for name, place in order.datasets.items():
        if _is_absent(place):
            raise UserError(
                f"The data set {name} is not at {place} on this node. An admin can correct its path."
            )
    return Path(spec.workdir or folder.code)


def _is_absent(path: str) -> bool:
    """Tell whether a path is missing. One that the worker may not look at, as root on NFS, is not."""
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def change_owner(folder: LaunchFolder, account: Account) -> None:
    """Give the job's files to its account, but not `work` itself, so it can't swap a folder for a link."""
    for path in folder.work.rglob("*"):
        os.chown(path, account.uid, account.gid, follow_symlinks=False)
    folder.work.chmod(0o711)


def remove_tree(path: Path) -> None:
    """Remove a folder, including subfolders that a job left read-only."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, folders, _ in os.walk(path):
            for inner in (Path(parent, name) for name in folders):
                if not inner.is_symlink():
                    inner.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
