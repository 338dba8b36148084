"""Putting a job's code, data and checkpoint in its folder."""

import contextlib
import hashlib
import os
import shutil
import subprocess
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote_to_bytes

from gpufleet.errors import UserError
from gpufleet.files import MAX_STORED_PATH_CHARS, make_links, relative_parts
from gpufleet.spec import JobSpec, upload_digest
from gpufleet.wire import BATCH_BYTES, SMALL_FILE_BYTES, File, Order, in_batches
from worker.host.accounts import Account
from worker.host.data_paths import is_absent
from worker.launch.archives import unpack
from worker.supervisor.folder import LaunchFolder

Fetch = Callable[[str, Path], None]
"""Downloads the file with a SHA-256 to a path."""
FetchSmall = Callable[[list[str]], list[bytes]]


def stage(fetch: Fetch, fetch_small: FetchSmall, folder: LaunchFolder, order: Order, spec: JobSpec) -> Path:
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
    for removed in order.removed:
        _remove_code(folder.code, removed)
    _restore(fetch, fetch_small, folder, _without_loose_links(folder, order.files))
    if spec.workdir and not os.path.isdir(spec.workdir):
        raise UserError(
            f"workdir {spec.workdir} is no folder on this node. Pin a node that has it, or use code."
        )
    for name, place in order.datasets.items():
        if is_absent(place):
            raise UserError(
                f"The data set {name} is not at {place} on this node. An admin can correct its path."
            )
    return Path(spec.workdir or folder.code)


def _remove_code(code: Path, path: str) -> None:
    file = code.joinpath(*relative_parts(path, len(path)))
    if os.path.realpath(file.parent) == str(file.parent) and (file.is_symlink() or file.is_file()):
        file.unlink()


def _without_loose_links(folder: LaunchFolder, files: list[File]) -> list[File]:
    """Turn a link into a copy of its file, where that file does not come with it."""
    coming = {_path_of(file) for file in files if not file.link}

    def is_loose(file: File) -> bool:
        target = os.path.normpath(os.path.join(os.path.dirname(_path_of(file)), file.link))
        has_content = file.sha256 != hashlib.sha256(file.link.encode()).hexdigest()
        return has_content and target not in coming and not os.path.lexists(folder.work / target)

    return [file.model_copy(update={"link": ""}) if file.link and is_loose(file) else file for file in files]


def _path_of(file: File) -> str:
    path = os.fsdecode(unquote_to_bytes(file.real_path)) if file.real_path else file.path
    return "/".join(relative_parts(path, MAX_STORED_PATH_CHARS))


def restored_paths(order: Order) -> tuple[set[str], set[str]]:
    """Return the paths, within `work`, of the files that this node saved, and of those that others did."""
    paths = {_path_of(file): file.borrowed for file in order.files}
    return {path for path in paths if not paths[path]}, {path for path in paths if paths[path]}


def _restore(fetch: Fetch, fetch_small: FetchSmall, folder: LaunchFolder, files: list[File]) -> None:
    """Put saved files and inputs in place, over the code. Each content is fetched once; links come last."""
    alike: dict[str, list[File]] = defaultdict(list)
    for file in sorted(files, key=lambda file: not file.borrowed):
        alike[file.sha256] += [] if file.link else [file]
    sizes = {sha256: same[0].size for sha256, same in alike.items() if same}
    small = {sha256: size for sha256, size in sizes.items() if size is not None and size <= SMALL_FILE_BYTES}
    for hashes in in_batches(small, small.__getitem__, BATCH_BYTES):
        for sha256, data in zip(hashes, fetch_small(hashes), strict=True):
            if hashlib.sha256(data).hexdigest() != sha256:
                raise UserError(f"The server's copy of {alike[sha256][0].path} is damaged.")
            for file in alike[sha256]:
                (path := _cleared(folder, file)).write_bytes(data)
                _set_details(path, file)
    for sha256 in sorted(sizes.keys() - small.keys()):
        first, *others = alike[sha256]
        fetch(sha256, source := _cleared(folder, first))
        _set_details(source, first)
        for file in others:
            _set_details(Path(shutil.copyfile(source, _cleared(folder, file))), file)
    make_links({_cleared(folder, file): file.link for file in files if file.link}, folder.work)


def _cleared(folder: LaunchFolder, file: File) -> Path:
    """Return a file's place, with real folders above it and nothing in it."""
    *parents, name = _path_of(file).split("/")
    path = folder.work
    for part in parents:
        path /= part
        if path.is_symlink() or not path.is_dir():
            path.unlink(missing_ok=True)
            path.mkdir()
    path /= name
    remove_tree(path) if path.is_dir() and not path.is_symlink() else path.unlink(missing_ok=True)
    return path


def _set_details(path: Path, file: File) -> None:
    if file.executable:
        path.chmod(0o755)
    if file.modified_ns is not None:  # Scripts find their newest save by its time.
        os.utime(path, ns=(now_ns := time.time_ns(), min(file.modified_ns, now_ns)))


def change_owner(folder: LaunchFolder, account: Account) -> None:
    """Give the job's files to its account, but not `work` itself, so it can't swap a folder for a link."""
    for path in folder.work.rglob("*"):
        os.chown(path, account.uid, account.gid, follow_symlinks=False)
    folder.work.chmod(0o711)


def remove_tree(path: Path) -> None:
    """Remove a folder, including subfolders that a job left read-only, or nested beyond Python's stack."""
    with contextlib.suppress(RecursionError):
        shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        script = '[ -L "$0" ] || chmod -R u+rwX "$0"; rm -rf "$0"'
        subprocess.run(["/bin/sh", "-c", script, path], stderr=subprocess.DEVNULL)


def move_to_trash(home: Path, path: Path) -> None:
    """Delete a folder in the background, by a rename first, so that no crash leaves half of it in place."""
    (home / "trash").mkdir(mode=0o700, exist_ok=True)
    trash = path.rename(home / "trash" / f"{path.name}.{time.time_ns()}")
    remove_in_background(trash)


def remove_in_background(path: Path) -> None:
    def remove() -> None:
        for pause_s in (1, 10, 100):  # Removing needs descriptors, which may be short for a while.
            with contextlib.suppress(OSError):
                return remove_tree(path)
            time.sleep(pause_s)
        return None

    threading.Thread(target=remove, daemon=True).start()
