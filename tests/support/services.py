"""A PostgreSQL and a Redis of the test's own, on free loopback ports, so that it may kill them."""

import contextlib
import os
import pwd
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import psycopg

from tests.support.lab import Lab, free_port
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

    @property
    def has_ended(self):
        return self._process.poll() is not None

    def kill(self):
        children = [] if self.has_ended else psutil.Process(self._process.pid).children(recursive=True)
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
def postgresql(*settings, within=None):
    initdb, host, port = program("initdb", "postgresql"), "127.0.0.1", free_port()
    folder = Path(tempfile.mkdtemp(prefix="gpufleet-postgresql-", dir=within))
    options = {"cwd": folder}
    if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
        nobody = pwd.getpwnam("nobody")
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid}
    create = [initdb, "-D", "data", "-U", "lab", "-A", "trust", "-E", "UTF8", "--no-sync"]
    subprocess.run(create, check=True, capture_output=True, **options)
    service = Service(
        [program("postgres", "postgresql"), "-D", "data", "-h", host, "-p", str(port), "-k", "", *settings],
        [program("pg_isready", "postgresql"), "-h", host, "-p", str(port)],
        **options,
    )
    service.url = f"postgresql://lab@{host}:{port}/postgres"
    try:
        yield service
    finally:
        service.stop()
        shutil.rmtree(folder)


def new_database(service):
    """The URL of an empty database."""
    name = f"fleet_{secrets.token_hex(4)}"
    with psycopg.connect(service.url, autocommit=True) as session:
        session.execute(f"CREATE DATABASE {name}")
    return service.url.removesuffix("postgres") + name


@contextlib.contextmanager
def redis(host="127.0.0.1"):
    port, password = str(free_port()), secrets.token_hex(16)
    listening = ["--bind", host, "--port", port, "--requirepass", password]
    service = Service(
        [program("redis-server", "redis-server"), *listening, "--save", ""],
        [program("redis-cli", "redis-server"), "-h", host, "-p", port, "ping"],
    )
    service.url = f"redis://:{password}@{host}:{port}/0"
    try:
        yield service
    finally:
        service.stop()


class Stack(NamedTuple):
    database: Service
    broker: Service
    env: dict[str, str]


@contextlib.contextmanager
def stack(redis_host="127.0.0.1", *settings, within=None):
    with postgresql(*settings, within=within) as database, redis(redis_host) as broker:
        yield Stack(
            database, broker, {"GPUFLEET_DATABASE_URL": database.url, "GPUFLEET_REDIS_URL": broker.url}
        )


@contextlib.contextmanager
def lab_under(command, folder):
    """A lab under `up`, or under `server` with a PostgreSQL and a Redis of its own."""
    with contextlib.ExitStack() as exits:
        env = exits.enter_context(stack()).env if command == "server" else {}
        yield exits.enter_context(Lab(folder, env=env, command=command))
