"""Adapter jobs: LoRA fine-tunes, run in parallel, as a base launch, or attached to a base launch."""

import fcntl
import os
from pathlib import Path

from gpufleet.spec import named_dataset, upload_digest
from gpufleet.trainer_config import TrainerConfig
from worker.kinds.base import Kind, StagedLaunch, trainer_command
from worker.supervisor.folder import private


class Adapter(Kind):
    needs_trainer = writes_data = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        order, job_file = launch.order, launch.write_job_file()
        config_file = launch.folder.data / "ticket.json"
        config = _trainer_config(launch)
        config_file.write_text(config.model_dump_json(exclude_defaults=True))
        if config.settings.shard is True and not (launch.base_folder or order.attached_launches):
            return trainer_command("adapters.sharded", config_file)
        if launch.spec.trains_in_parallel:
            return trainer_command("adapters.parallel", config_file, job_file)
        if launch.base_folder:
            return trainer_command("adapters.rider", config_file, launch.base_folder.socket)
        limits = {"--vram-mb": config.vram_mb, "--ram-mb": config.ram_mb}
        options = [f"--expect={order.attached_launches}"]
        options += [f"{name}={mb}" for name, mb in limits.items() if mb]
        return trainer_command("adapters.serving", config_file, launch.folder.socket, *options)


def _trainer_config(launch: StagedLaunch) -> TrainerConfig:
    """Fetch the job's uploaded data, and return its settings with this host's paths in them."""
    order, spec, folder = launch.order, launch.spec, launch.folder
    assert spec.adapter is not None
    file_names: dict[str, str] = {}

    def on_this_host(_: str, source: str) -> str:
        if named := named_dataset(source):
            return str(Path(order.datasets[named[0]], named[1]))
        if order.attached_launches or not (digest := upload_digest(source)):
            return source
        fetched = str(_fetch_once(launch, digest))
        file_names.update({fetched: order.file_names[source]} if source in order.file_names else {})
        return fetched

    settings = spec.adapter.model_copy(update=spec.adapter.changed_files(on_this_host))
    return TrainerConfig(
        job=str(order.job_id),
        name=spec.name or f"Adapter of job {order.job_id}",
        settings=settings,
        folder=Path(spec.workdir or (launch.base_folder or folder).code),
        out=folder.output,
        checkpoints=folder.checkpoint,
        metrics=folder.metrics,
        start_from=folder.inputs / "adapter" if settings.init_from else None,
        batch_cards=spec.batch_cards if settings.shard is True else 1,
        vram_mb=next((share.vram_mb for share in order.cards if not share.whole), None),
        ram_mb=order.ram_cap_mb,
        early_stopping_group=order.early_stopping_group,
        file_names=file_names,
        preview=None if order.attached_launches or order.rank else folder.examples,
        peer_losses=folder.peer_losses,
    )


def _fetch_once(launch: StagedLaunch, sha256: str) -> Path:
    """Fetch an upload once for all the adapters over one base, to a place where no job can write."""
    path = (launch.base_folder or launch.folder).path / "datasets" / sha256
    path.parent.mkdir(mode=0o711, exist_ok=True)
    with open(path.with_suffix(".lock"), "w", opener=private) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            launch.fetch(sha256, path)
            path.chmod(0o400)
            if launch.account:
                os.chown(path, launch.account.uid, launch.account.gid)
    return path


KIND = Adapter()
