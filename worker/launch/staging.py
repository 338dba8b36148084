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
"""Takes a SHA-256, and where its file goes."""


def stage(fetch: Fetch, folder: LaunchFolder, order: Order, spec: JobSpec) -> Path:
    """Returns the job's working directory. Starts afresh, so it may be repeated after a crash."""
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
    """Not if the worker may merely not look, as root on NFS: the job's own account may well."""
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


def hand_over(folder: LaunchFolder, account: Account) -> None:
    """`work` itself stays the worker's, so a job can't swap its output folder for a link."""
    for path in folder.work.rglob("*"):
        os.chown(path, account.uid, account.gid, follow_symlinks=False)
    folder.work.chmod(0o711)


def remove_tree(path: Path) -> None:
    """Also removes folders that a job left read-only."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, folders, _ in os.walk(path):
            for inner in (Path(parent, name) for name in folders):
                if not inner.is_symlink():
                    inner.chmod(0o700)
        shutil.rmtree(path, ignore_errors=True)
