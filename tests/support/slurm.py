"""Debian's Slurm, with its nodes as daemons on this machine. Start it inside a network namespace."""

import contextlib
import getpass
import os
import socket
import subprocess

import psutil

from tests.support.lab import Process, free_port
from tests.support.programs import program
from tests.support.waiting import until

# Slurm wants a device file for each card, and never opens it.
_DEVICES = ("/dev/tty0", "/dev/tty1", "/dev/tty2", "/dev/tty3")


@contextlib.contextmanager
def running(argv, env, log):
    process = Process(argv, env, log)
    try:
        yield
    finally:
        for one in [*psutil.Process(process.popen.pid).children(recursive=True), process.popen]:
            with contextlib.suppress(psutil.NoSuchProcess):
                one.kill()
        process.popen.wait()


@contextlib.contextmanager
def slurm(folder, nodes=("birch",), cpus=8, cards=0):
    """Yield the variables with which Slurm's commands reach it. Its scheduler is tuned not to wait."""
    host, key, munge = socket.gethostname().split(".")[0], folder / "munge.key", folder / "munge.socket"
    # Slurm resolves no name on a host that has no address but 127.0.0.1.
    subprocess.run(["ip", "address", "replace", "127.0.0.2/8", "dev", "lo"], check=True)
    key.write_bytes(os.urandom(128))
    key.chmod(0o600)
    settings = {
        "ClusterName": "peers",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": free_port(),
        "SlurmUser": getpass.getuser(),
        "AuthInfo": f"socket={munge}",
        "StateSaveLocation": folder / "state",
        "SlurmdSpoolDir": folder / "spool-%n",
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd-%n.pid",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU_Memory",
        "DefMemPerCPU": 100,
        "FirstJobId": 5000,
        "GresTypes": "gpu",
        "SlurmdParameters": "config_overrides",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "CommunicationParameters": "NoCtldInAddrAny,NoInAddrAny",
        "SchedulerParameters": "batch_sched_delay=0,sched_min_interval=0",
    }
    has = f"CPUs={cpus} RealMemory=16000 Features=fast" + f" Gres=gpu:a100:{cards}" * bool(cards)
    lines = [f"{name}={value}" for name, value in settings.items()]
    lines += [
        f"NodeName={one} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} {has}" for one in nodes
    ]
    (folder / "slurm.conf").write_text(
        "\n".join([*lines, "PartitionName=gpu Nodes=ALL Default=YES State=UP\n"])
    )
    devices = (f"Name=gpu Type=a100 File={device}\n" for device in _DEVICES[:cards])
    (folder / "gres.conf").write_text("".join(devices))
    env = {"PATH": "/usr/sbin:/usr/bin:/bin", "SLURM_CONF": str(folder / "slurm.conf")}

    def call(*argv):
        return subprocess.run(argv, env=env, cwd=folder, text=True, capture_output=True).stdout

    files = [f"--{name}-file={folder / f'munge.{name}'}" for name in ("key", "pid", "seed")]
    with contextlib.ExitStack() as daemons:
        munged = [program("munged", "munge"), "-F", "-f", f"--socket={munge}", *files]
        daemons.enter_context(running(munged, env, folder / "munged.log"))
        until(munge.exists, "munged")
        daemons.enter_context(
            running([program("slurmctld", "slurmctld"), "-D"], env, folder / "slurmctld.log")
        )
        for node in nodes:
            slurmd = [program("slurmd", "slurmd"), "-D", "-N", node]
            daemons.enter_context(running(slurmd, env, folder / f"slurmd-{node}.log"))
        until(lambda: call("sinfo", "-h", "-o", "%t").strip() == "idle", "Slurm's nodes")
        try:
            yield env
        finally:
            call("scancel", "--partition=gpu")
            until(lambda: not call("squeue", "-h"), "Slurm's jobs to end")
