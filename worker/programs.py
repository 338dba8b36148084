"""The command line of each kind of launch, and the files that it reads."""

import fcntl
import json
import os
import sys
from pathlib import Path

from gpufleet import sweeps
from gpufleet.spec import JobSpec, named_dataset, upload_digest
from gpufleet.trainer_config import TrainerConfig
from gpufleet.units import MAX_DURATION_S
from gpufleet.wire import Order
from worker.host.accounts import Account
from worker.launch import env_vars
from worker.launch.staging import Fetch
from worker.supervisor.folder import LaunchFolder, private


def trainer(module: str, *arguments: object) -> list[str]:
    # -P keeps a trainer.py in the job's own folder from standing in for ours.
    return [sys.executable, "-P", "-m", f"trainer.{module}", *map(str, arguments)]


def prepare(
    fetch: Fetch,
    folder: LaunchFolder,
    base_launch: LaunchFolder | None,
    order: Order,
    spec: JobSpec,
    account: Account | None,
) -> list[str]:
    if spec.kind == "hold":
        return ["sleep", str(MAX_DURATION_S)]
    if spec.command is not None:
        command = sweeps.filled_command(spec.command, env_vars.data_paths(order))
        return ["/bin/sh", "-c", command] if isinstance(command, str) else command
    job_file = folder.data / "job.json"
    job_file.write_text(json.dumps(spec.to_json()))
    if spec.adapter is None:
        return trainer("parallel", job_file)
    file_names: dict[str, str] = {}

    def on_this_host(_: str, source: str) -> str:
        if named := named_dataset(source):
            return str(Path(order.datasets[named[0]], named[1]))
        if order.attached_launches or not (digest := upload_digest(source)):
            return source
        fetched = str(_fetch_once(fetch, digest, base_launch or folder, account))
        file_names.update({fetched: order.file_names[source]} if source in order.file_names else {})
        return fetched

    settings = spec.adapter.model_copy(update=spec.adapter.changed_files(on_this_host))
    ticket = TrainerConfig(
        job=str(order.job_id),
        name=spec.name or f"Adapter of job {order.job_id}",
        settings=settings,
        folder=Path(spec.workdir or (base_launch or folder).code),
        out=folder.output,
        checkpoints=folder.checkpoint,
        metrics=folder.metrics,
        start_from=folder.inputs / "adapter" if settings.init_from else None,
        early_stopping_group=order.early_stopping_group,
        file_names=file_names,
        preview=None if order.attached_launches or order.rank else folder.examples,
        peer_losses=_peer_losses_file(folder),
    )
    path = folder.data / "ticket.json"
    path.write_text(ticket.model_dump_json(exclude_defaults=True))
    if spec.trains_in_parallel:
        return trainer("adapters.parallel", path, job_file)
    if base_launch:
        return trainer("adapters.rider", path, base_launch.socket)
    limits = {
        "--vram-mb": next((share.vram_mb for share in order.cards if not share.whole), None),
        "--ram-mb": order.ram_cap_mb,
    }
    options = [f"{name}={mb}" for name, mb in limits.items() if mb]
    return trainer("adapters.serving", path, folder.socket, f"--expect={order.attached_launches}", *options)


def _fetch_once(fetch: Fetch, sha256: str, folder: LaunchFolder, account: Account | None) -> Path:
    """Adapters over one base mostly have one data set. It is kept where no job can write."""
    path = folder.path / "datasets" / sha256
    path.parent.mkdir(mode=0o711, exist_ok=True)
    with open(path.with_suffix(".lock"), "w", opener=private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            fetch(sha256, path)
            path.chmod(0o400)
            if account:
                os.chown(path, account.uid, account.gid)
    return path


def _peer_losses_file(folder: LaunchFolder) -> Path:
    return folder.path / "rivals.json"


def write_peer_losses(folder: LaunchFolder, peer_losses: dict[str, dict[str, float]]) -> None:
    partial = _peer_losses_file(folder).with_suffix(".partial")
    partial.write_text(json.dumps(peer_losses))
    partial.chmod(0o644)
    partial.replace(_peer_losses_file(folder))
