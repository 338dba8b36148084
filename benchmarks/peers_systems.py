"""gpufleet, jobd and Slurm, each with eight slots on this machine. Each gives a function that submits."""

import contextlib
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx2

from tests.support import services
from tests.support.lab import Lab
from tests.support.slurm import running
from tests.support.slurm import slurm as real_slurm
from tests.support.waiting import until

SLOTS = 8
Submit = Callable[[str], object]


@contextlib.contextmanager
def embedded(folder: Path) -> Iterator[Submit]:
    with Lab(folder) as lab:
        lab.add_worker("birch", "--cpus", SLOTS)
        yield lambda script: lab.submit(["sh", "-c", script])


@contextlib.contextmanager
def production(folder: Path) -> Iterator[Submit]:
    with services.stack() as stack, Lab(folder, env=stack.env, command="server") as lab:
        lab.add_worker("birch", "--cpus", SLOTS)
        yield lambda script: lab.submit(["sh", "-c", script])


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def jobd(folder: Path, venv: Path) -> Iterator[Submit]:
    # It would use systemd-run if it found one, which fails where systemd isn't running.
    (folder / "bin").mkdir()
    for name in ("sh", "date", "sleep", "cat"):
        (folder / "bin" / name).symlink_to(f"/bin/{name}")
    url = "http://127.0.0.1:8765"
    env = {
        "PATH": str(folder / "bin"),
        "HOME": str(folder),
        "JOBD_ALLOW_NO_AUTH": "1",
        "JOBD_HOST": "127.0.0.1",
        "JOBD_CONFIG_DIR": str(folder),
        "JOBD_DB_URL": f"sqlite:///{folder}/jobd.db",
        "JOBD_URL": url,
        "JOBD_WORKER_HOST": "local",
        "JOBD_WORKER_MAX_CONCURRENT_JOBS": str(SLOTS),
    }
    with running([venv / "bin/jobd"], env, folder / "server.log"):
        until(lambda: _listens(8765), "jobd")
        with (
            running([venv / "bin/jobd-worker"], env, folder / "worker.log"),
            httpx2.Client(base_url=url, trust_env=False) as http,
        ):
            until(lambda: http.get("/workers").json(), "jobd's worker")
            job = {"cwd": str(folder), "project": "default"}
            yield lambda script: http.post(
                "/submit", json={"cmd": ["sh", "-c", script], **job}
            ).raise_for_status()


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[Submit]:
    with real_slurm(folder, cpus=SLOTS) as env:
        yield lambda script: subprocess.check_output(
            ["sbatch", "-o", "/dev/null", "--wrap", script], env=env, cwd=folder
        )
