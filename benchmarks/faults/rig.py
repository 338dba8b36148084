"""A production fleet with each host in a network namespace and on a small disk, and what may befall it."""

import contextlib
import os
import random
import resource
import signal
import struct
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from tests.support import disks, netns, services, stalls
from tests.support.lab import Lab, Process

HOSTS = ("ash", "birch", "cedar", "damson")
CARDS = 4
OPEN_FILES = 256
SERVER = "server"
TIMING = {"GPUFLEET_OFFLINE_AFTER": "3s", "GPUFLEET_LEASE": "8s", "GPUFLEET_STALL_TIMEOUT": "15s"}
_Fault = Iterator[None]


def uptime_s() -> float:
    return float(Path("/proc/uptime").read_text().split()[0])


class Rig:
    def __init__(self, folder: Path, exits: contextlib.ExitStack) -> None:
        self.folder, self.truth, self._exits = folder, folder / "truth", exits
        self.given = folder / "truth.given"
        self.truth.mkdir()
        self.given.mkdir()
        self.frozen: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self.crashes: list[str] = []
        self._down: set[Process] = set()
        self._restarting = threading.Lock()
        source = Path(__file__).with_name("clock.c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", folder / "clock.so", source], check=True)
        self._network = exits.enter_context(netns.Network(1 + len(HOSTS)))
        netns.enter(self._network.namespaces[0])
        address = self._network.address(0)
        self._database_disk = Path(exits.enter_context(tempfile.TemporaryDirectory()))
        exits.enter_context(disks.small_disk(self._database_disk, 400))
        self._stack = exits.enter_context(
            services.stack(address, "-c", "max_wal_size=64MB", within=self._database_disk)
        )
        env = self._stack.env | TIMING | self._equip(SERVER)
        self.lab = exits.enter_context(Lab(folder, "--host", address, env=env, command="server"))
        for name in HOSTS:
            self.lab.add_worker(
                name,
                *("--cpus", 16, "--simulate", ",".join(["rtx-4090:24564"] * CARDS)),
                env=self._equip(name) | {"HOST": name, "TRUTH": str(self.truth)},
                prefix=[*self._network.prefix(_place(name)), "prlimit", f"--nofile={OPEN_FILES}"],
            )
        self.large_job = self.lab.run("head -c 8000000 /dev/zero > large")["id"]

    def _equip(self, name: str) -> dict[str, str]:
        """Give it a disk and a clock of its own."""
        home, clock = self.folder / name, self.folder / f"{name}.clock"
        self._exits.enter_context(disks.small_disk(home, 600 if name == SERVER else 300))
        clock.write_bytes(bytes(8))
        return {"LD_PRELOAD": str(self.folder / "clock.so"), "CLOCK_ERROR_FILE": str(clock)}

    def processes_on(self, name: str) -> list[int]:
        listing = ["ip", "netns", "pids", self._network.namespaces[_place(name)]]
        return [int(pid) for pid in subprocess.run(listing, capture_output=True, check=True).stdout.split()]

    def restart_what_has_ended(self) -> None:
        """As systemd would. A server does not start without its database; a worker has no such excuse."""
        with self._restarting:
            for name, process in {SERVER: self.lab.server, **self.lab.workers}.items():
                if process not in self._down and process.popen.poll() is not None:
                    last_words = process.output.strip().splitlines()[-3:]
                    if "Can't use the database" not in " ".join(last_words):
                        self.crashes.append(f"{name} ended by itself: {last_words}")
                    process.start()

    @contextlib.contextmanager
    def killed(self, name: str, _: random.Random) -> _Fault:
        process = self.lab.workers.get(name, self.lab.server)
        with self._restarting:
            self._down.add(process)
            process.kill()
        yield
        with self._restarting:
            process.start()
            self._down.remove(process)

    @contextlib.contextmanager
    def one_process_killed(self, _: str, chance: random.Random) -> _Fault:
        """One that plans, forecasts or answers requests."""
        while True:
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                chance.choice(psutil.Process(self.lab.server.popen.pid).children()).kill()
                break
            time.sleep(0.2)
        yield

    @contextlib.contextmanager
    def service_killed(self, name: str, _: random.Random) -> _Fault:
        service = self._stack.broker if name == "Redis" else self._stack.database
        service.kill()
        yield
        service.start()

    @contextlib.contextmanager
    def partitioned(self, name: str, _: random.Random) -> _Fault:
        self._network.cut(_place(name))
        yield
        self._network.mend(_place(name))

    @contextlib.contextmanager
    def asleep(self, name: str, chance: random.Random) -> _Fault:
        stopped, began_s = set[int](), uptime_s()
        with self.partitioned(name, chance):
            while running := set(self.processes_on(name)) - stopped:
                _signal(running, signal.SIGSTOP)
                stopped |= running
            yield
        _signal(stopped, signal.SIGCONT)
        self.frozen[name].append((began_s, uptime_s()))

    @contextlib.contextmanager
    def disk_full(self, name: str, _: random.Random) -> _Fault:
        filler = disks.fill(self.folder / name)
        yield
        filler.unlink()

    @contextlib.contextmanager
    def database_disk_full(self, _: str, __: random.Random) -> _Fault:
        """PostgreSQL stops if its write-ahead log has no room, and is then started again."""
        filler = disks.fill(self._database_disk)
        yield
        filler.unlink()
        time.sleep(1)
        if self._stack.database.has_ended:
            self._stack.database.start()

    @contextlib.contextmanager
    def clients_stalled(self, _: str, __: random.Random) -> _Fault:
        with contextlib.ExitStack() as clients:
            with contextlib.suppress(OSError):
                path = f"/jobs/{self.large_job}/artifacts/workdir/large"
                clients.enter_context(stalls.stalled_downloads(self.lab, path, 60))
            yield

    @contextlib.contextmanager
    def clients_silent(self, _: str, __: random.Random) -> _Fault:
        with contextlib.ExitStack() as clients:
            with contextlib.suppress(OSError):
                clients.enter_context(stalls.dead_uploads(self.lab, 40))
            yield

    @contextlib.contextmanager
    def few_files(self, name: str, chance: random.Random) -> _Fault:
        """Leave a worker only a few more descriptors than it has open."""
        worker = psutil.Process(self.lab.workers[name].popen.pid)
        time.sleep(2)  # It may have just been started, and has yet to load its libraries.
        worker.rlimit(resource.RLIMIT_NOFILE, (worker.num_fds() + chance.choice([2, 6]), OPEN_FILES))
        yield
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.rlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))

    @contextlib.contextmanager
    def clock_wrong(self, name: str, chance: random.Random) -> _Fault:
        with (self.folder / f"{name}.clock").open("r+b") as clock:
            os.pwrite(clock.fileno(), struct.pack("q", chance.choice([-86400, -600, 600, 86400])), 0)
            yield
            os.pwrite(clock.fileno(), bytes(8), 0)


def _place(name: str) -> int:
    return 1 + HOSTS.index(name)


def _signal(pids: set[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


# Each with whom it may befall, what of theirs it takes up meanwhile, and its lengths in seconds.
# The long ones outlast the lease, the grace and the margin, so jobs move.
FAULTS: dict[
    str, tuple[Callable[..., contextlib.AbstractContextManager[None]], tuple[str, ...], str, list[int]]
] = {
    "server killed": (Rig.killed, (SERVER,), "processes", [0, 2, 5]),
    "one server process killed": (Rig.one_process_killed, (SERVER,), "processes", [0]),
    "worker killed": (Rig.killed, HOSTS, "processes", [0, 4, 20]),
    "Redis killed": (Rig.service_killed, ("Redis",), "processes", [0, 5, 15]),
    "PostgreSQL killed": (Rig.service_killed, ("PostgreSQL",), "processes", [0, 2, 5]),
    "host partitioned": (Rig.partitioned, HOSTS, "processes", [5, 25, 25]),
    "host frozen": (Rig.asleep, HOSTS, "processes", [5, 25, 25]),
    "host's disk full": (Rig.disk_full, HOSTS, "disk", [5, 12]),
    "server's disk full": (Rig.disk_full, (SERVER,), "disk", [5, 12]),
    "PostgreSQL's disk full": (Rig.database_disk_full, ("PostgreSQL",), "processes", [5, 12]),
    "downloads stalled": (Rig.clients_stalled, (SERVER,), "downloads", [10, 25]),
    "uploads silent": (Rig.clients_silent, (SERVER,), "uploads", [10, 25]),
    "worker short of open files": (Rig.few_files, HOSTS, "processes", [5, 12]),
    "host's clock wrong": (Rig.clock_wrong, HOSTS, "clock", [10, 25]),
    "server's clock wrong": (Rig.clock_wrong, (SERVER,), "clock", [5, 15]),
}
