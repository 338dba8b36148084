"""What a simulated job writes, and the checks that each byte of it goes where it should."""

import shutil

from fleet.core import blobs
from fleet.jobs.models import Artifact, Launch


def read(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def _write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(data)


def save(life, folder, step):
    """One file of each size that travels its own way, one that never changes, and a manifest last."""
    order, name = life.order, f"save-{life.order.attempt:02}-{step:02}"
    mark, older = f"{life.launch} {step}".encode(), sorted(folder.checkpoint.iterdir())
    files = {
        f"small-{order.rank}": mark * 2,
        f"large-{order.rank}": mark * 9,
        f"same-{order.rank}": b"=" * 99,
    }
    life.saves.append({f"{name}/{path}": data for path, data in (files | {"manifest.json": mark}).items()})
    _write(folder.checkpoint, life.saves[-1])
    for old in older:
        shutil.rmtree(old)
    _write(folder.code, {f"out/{order.rank}-of-{order.attempt}": mark, f"out/{order.rank}-last": mark * 9})
    life.workdir = _own(read(folder.code), order.rank)


def _own(files, rank):
    return {path: data for path, data in files.items() if path.startswith(f"out/{rank}-")}


def check_start(life, folder, lives):
    """The checkpoint is one save of each rank's, and nothing that an orderly ending left is missing."""
    order, got, workdir = life.order, read(folder.checkpoint), read(folder.code)
    earlier = [one for one in lives if one.order.job_id == order.job_id and one.order.attempt < order.attempt]
    for rank in range(order.nodes):
        of_rank = [one for one in earlier if one.order.rank == rank]
        part = {path: data for path, data in got.items() if path.endswith(f"-{rank}")}
        saves = [
            {path: data for path, data in one.items() if path[-1] != "n"}
            for old in of_rank
            for one in old.saves
        ]
        assert not part or part in saves, f"job {order.job_id} got a mixed checkpoint: {sorted(got)}"
        states = [old.workdir for old in of_rank if order.spec.get("resume_workdir")]
        assert _own(workdir, rank) in [{}, *states], f"job {order.job_id} got a mixed working folder"
    life.workdir = _own(workdir, order.rank)
    last = [one for one in earlier if one.order.attempt == order.attempt - 1]
    in_order = len(last) == order.nodes and not Launch.objects.filter(
        pk__in=[one.launch for one in last], abandoned=True
    )
    for old in last if in_order else ():
        shards = {path: data for path, data in old.saves[-1].items() if path[-1] != "n"}
        assert shards.items() <= got.items(), f"job {order.job_id} got {sorted(got)}, not {sorted(shards)}"
        if order.spec.get("resume_workdir"):
            assert _own(workdir, old.order.rank) == old.workdir, f"job {order.job_id} lost its working folder"
        life.host.weather.count("save checked after a restart")


def check_results(life):
    """Whatever its attempt came to, the server has all that a run wrote."""
    rows = Artifact.objects.filter(launch=life.launch, area__in=["output", "workdir"])
    prefix = f"rank-{life.order.rank}/" * bool(life.order.rank)
    stored = {row.path.removeprefix(prefix): blobs.blob_path(row.sha256).read_bytes() for row in rows}
    written = {f"workdir/{path}": data for path, data in life.workdir.items()} | life.results
    kept = Launch.objects.get(pk=life.launch).kept and any((life.host.home / "kept").glob(f"*{life.launch}*"))
    assert stored == written or kept, (
        f"the files of {life.launch} are {sorted(stored)}, not {sorted(written)}"
    )
