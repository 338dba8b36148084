"""Where the product meets the clock, threads and the kernel, and what stands there in a simulation.

These replacements last, so a simulation has a process of its own.
"""

import contextlib
import datetime
import logging
import os
import time

from django.utils import timezone

import scheduler
from fleet.cluster import intervals
from fleet.core import locking
from fleet.messaging import publisher
from fleet.planning import run_history, snapshots
from gpufleet import wire
from gpufleet.hostmemory import Memory
from tests.simulation import world
from tests.simulation.host import TICK_S, Held
from worker import agent
from worker.launch import artifact_uploader, file_sender, kept_files, runner, staging, supervision
from worker.supervisor import processes
from worker.supervisor.folder import LaunchFolder


def _host():
    return world.me().machine


def _wall_s():
    return world.EPOCH_S + world.now.time_s + world.now.server.clock_error_s


class _Datetime(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.datetime.fromtimestamp(_wall_s(), tz)


class _NothingIsSwallowed(logging.Handler):
    """The product logs an error that it did not expect, and goes on."""

    def emit(self, record):
        if record.exc_info and not isinstance(record.exc_info[1], OSError):
            raise AssertionError(record.getMessage()) from record.exc_info[1]


def replace():
    time.time, time.monotonic = _wall_s, lambda: world.now.time_s
    time.time_ns = lambda: round(_wall_s() * 1e9)
    time.sleep = lambda seconds: world.now.sleep(seconds)
    time.clock_gettime = lambda _: world.now.time_s - _host().booted_s
    timezone.datetime = _Datetime
    os.urandom = lambda size: world.now.chance.randbytes(min(size, 16)).ljust(size)
    os.fsync = lambda _: None
    logging.getLogger().handlers = [_NothingIsSwallowed()]
    for module in (agent, runner, artifact_uploader, kept_files, staging, snapshots, run_history):
        module.threading = world.threading
    _replace_for_server()
    _replace_for_hosts()


def _replace_for_server():
    scheduler.Planner = _CheckedPlanner
    # No thread gives way inside a transaction, so each is alone already.
    locking._sqlite_turn = contextlib.nullcontext()
    publisher._outbox = lambda: world.now.server
    intervals.enrolled_nodes = lambda: len(world.now.server.hosts)
    intervals.least_gap_s = lambda: 5
    intervals.list_lag_s = lambda: 0 if world.now.server.weather.is_calm else 20


class _CheckedPlanner(scheduler.Planner):
    def plan(self, snapshot, now, explain=None):
        kept = super().plan(snapshot, now, explain)
        assert kept == scheduler.plan(snapshot, now, explain), (
            "The kept cluster plans otherwise than a new one."
        )
        return kept


def _replace_for_hosts():
    agent.OUTPUT_POLL_S = agent.RETRY_S = TICK_S
    artifact_uploader.LOOK_EVERY_S = 3 * TICK_S
    wire.SMALL_FILE_BYTES = staging.SMALL_FILE_BYTES = 200
    file_sender.TINY_BYTES = 50
    runner.read_memory = lambda: Memory(64000, 60000)
    supervision.lock = lambda folder: Held(_host().locks[folder.path])
    supervision.spawn = lambda folder, held, secrets: _host().spawn(folder, held)
    processes.boot_id = lambda: _host().boot_id
    processes.identified = lambda known: _host().supervisors.get(known["pid"])
    processes.send = lambda found, number: [_host().signal(one.pid, number) for one in found]
    processes.marked_with = lambda launch_id: []
    processes.counter = lambda path, key: 0
    write = LaunchFolder.write

    def write_between_steps(folder, name, data, durable=True):
        host = _host()
        host.step()
        if name != "exit":  # For which space is set aside.
            host.check_space()
        write(folder, name, data)
        if not durable:
            host.unsynced.append(folder.path / f"{name}.json")
        host.step()

    LaunchFolder.write = write_between_steps
