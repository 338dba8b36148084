"""A PostgreSQL and a Redis of the test's own, on free loopback ports, so that it may kill them."""

import contextlib
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil

from tests.support.lab import free_port
from tests.support.programs import program
from tests.support.waiting import until


class Service:
    def __init__(self, argv, probe, **options):
        self._argv, self._probe, self._options = argv, probe, options
        self.start()

    def start(self):
        self._process = subprocess.Popen(
            self._argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, **self._options
        )
        until(lambda: subprocess.run(self._probe, capture_output=True).returncode == 0, self._argv[0])

    def kill(self):
        children = psutil.Process(self._process.pid).children(recursive=True)
        self._process.kill()
        self._process.wait()
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        psutil.wait_procs(children, timeout=10)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(30)


@contextlib.contextmanager
def postgresql():
    initdb, port = program("initdb", "postgresql"), free_port()
    folder = Path(tempfile.mkdtemp(prefix="gpufleet-postgresql-"))
    options = {"cwd": folder}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
    create = [initdb, "-D", "data", "-U", "lab", "-A", "trust", "-E", "UTF8", "--no-sync"]
    subprocess.run(create, check=True, capture_output=True, **options)
    service = Service(
        [program("postgres", "postgresql"), "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""],
        [program("pg_isready", "postgresql"), "-h", "127.0.0.1", "-p", str(port)],
        **options,
    )
    service.url = f"postgresql://lab@127.0.0.1:{port}/postgres"
    try:
        yield service
    finally:
        service.stop()
        shutil.rmtree(folder)


@contextlib.contextmanager
def redis():
    port = str(free_port())
    service = Service(
        [program("redis-server", "redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""],
        [program("redis-cli", "redis-server"), "-p", port, "ping"],
    )
    service.url = f"redis://127.0.0.1:{port}/0"
    try:
        yield service
    finally:
        service.stop()
