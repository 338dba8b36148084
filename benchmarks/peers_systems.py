"""gpufleet, jobd and Slurm, each with eight slots on this machine. Each gives a function that submits."""

import contextlib
import getpass
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx2
import psutil

from tests.support import services
from tests.support.lab import Lab, Process, free_port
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


@contextlib.contextmanager
def _running(argv: list[object], env: dict[str, str], log: Path) -> Iterator[None]:
    process = Process(argv, env, log)
    try:
        yield
    finally:
        for one in [*psutil.Process(process.popen.pid).children(recursive=True), process.popen]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
        process.popen.wait()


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
    with _running([venv / "bin/jobd"], env, folder / "server.log"):
        until(lambda: _listens(8765), "jobd")
        with (
            _running([venv / "bin/jobd-worker"], env, folder / "worker.log"),
            httpx2.Client(base_url=url, trust_env=False) as http,
        ):
            until(lambda: http.get("/workers").json(), "jobd's worker")
            job = {"cwd": str(folder), "project": "default"}
            yield lambda script: http.post(
                "/submit", json={"cmd": ["sh", "-c", script], **job}
            ).raise_for_status()


@contextlib.contextmanager
def slurm(folder: Path) -> Iterator[Submit]:
    host, key, munge = socket.gethostname().split(".")[0], folder / "munge.key", folder / "munge.socket"
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    settings = {
        "ClusterName": "peers",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmdPort": free_port(),
        "SlurmUser": getpass.getuser(),
        "AuthInfo": f"socket={munge}",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs={SLOTS}",
        "PartitionName": "all Nodes=ALL Default=YES State=UP",
    }
    (folder / "slurm.conf").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    env = {"PATH": "/usr/sbin:/usr/bin:/bin", "SLURM_CONF": str(folder / "slurm.conf")}

    def call(*argv: str) -> str:
        return subprocess.check_output(argv, env=env, cwd=folder, text=True)

    files = [f"--{name}-file={folder / f'munge.{name}'}" for name in ("key", "pid", "seed")]
    with _running(["munged", "-F", "-f", f"--socket={munge}", *files], env, folder / "munged.log"):
        until(munge.exists, "munged")
        with (
            _running(["slurmctld", "-D"], env, folder / "slurmctld.log"),
            _running(["slurmd", "-D"], env, folder / "slurmd.log"),
        ):
            until(lambda: call("sinfo", "-h", "-o", "%t").strip() == "idle", "Slurm's node")
            try:
                yield lambda script: call("sbatch", "-o", "/dev/null", "--wrap", script)
            finally:
                call("scancel", "--partition=all")
                until(lambda: not call("squeue", "-h"), "Slurm's jobs to end")
