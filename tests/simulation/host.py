"""A host: the real worker on real folders. Its kernel, its cards and its jobs' processes are simulated."""

import collections
import errno
import itertools
import os
import signal
from dataclasses import dataclass, field
from types import SimpleNamespace
from uuid import UUID

from django.http import HttpResponse

from fleet.core.resumable import Rest
from fleet.workers import routes
from gpufleet import wire
from tests.simulation import checks, files, world
from tests.simulation.server import LONGEST_DELAY_S, request_of
from worker.agent import Agent
from worker.context import Context
from worker.devices.simulated import Simulated
from worker.settings import Settings
from worker.supervisor.folder import LaunchFolder, now_s
from worker.supervisor.main import Supervisor

CARD_MB = 24000
TICK_S = 2
SAVE_EVERY = 4


@dataclass
class Life:
    """The truth about one run of a job's command."""

    host: "Host"
    launch: UUID
    order: wire.Order
    output: bytes = b""
    saves: list[dict[str, bytes]] = field(default_factory=list)
    workdir: dict[str, bytes] = field(default_factory=dict)
    results: dict[str, bytes] = field(default_factory=dict)
    exit_code: int | None = None
    over: bool = False
    excuses: set[str] = field(default_factory=set)
    """What befell it. Without any, it must run to its end and be accepted."""


class Calls:
    """In place of `worker.client.Server`, which would send these over HTTP."""

    def __init__(self, host):
        self._host, self._machine = host, host.boot_id

    def _call(self, view, body, *arguments):
        host, machine = self._host, self._machine
        host.step()
        sent = body if isinstance(body, bytes) else body.model_dump_json().encode()
        answer = host.server.call(lambda: view(request_of(host.credential, machine, sent), *arguments), host)
        host.step()
        return answer.content

    def sync(self, message):
        return wire.SyncReply.model_validate_json(self._call(routes.post_sync, message))

    def claim(self, launch, nonce):
        return wire.Order.model_validate_json(self._call(routes.claim, wire.Claim(nonce=nonce), launch))

    def ready(self, launch):
        world.now.sleep(2)
        return wire.Readiness.model_validate_json(self._call(routes.ready, b"", launch)).waiting_for

    def gang_has_failed(self, launch):
        world.now.sleep(2)
        return wire.GangOutcome.model_validate_json(self._call(routes.gang_outcome, b"", launch)).failed

    def fetch(self, launch, sha256, target):
        def download(request):
            with routes.get_blob(request, launch, sha256).file_to_stream as file:
                return HttpResponse(file.read())

        target.write_bytes(self._call(download, b""))

    def fetch_small(self, launch, hashes):
        answer = self._call(routes.get_small_blobs, wire.Hashes(hashes=hashes), launch)
        return wire.Contents.model_validate_json(answer).contents

    def offer(self, launch, area, manifest):
        return wire.Hashes.model_validate_json(
            self._call(routes.post_manifest, manifest, launch, area)
        ).hashes

    def deliver(self, launch, area, path, file, sha256):
        data = os.pread(file.fileno(), 1000, 0)
        self._call(routes.put_file, data, launch, area, path, Rest(sha256=sha256, size=len(data)))

    def seal(self, launch, area, seal):
        self._call(routes.seal, seal, launch, area)

    def discard(self, launch, draft):
        self._call(routes.discard_draft, b"", launch, draft)


class SteadyAgent(Agent):
    _FACTS = wire.HostFacts(
        hostname="h", address="10.0.0.1", version="0", enforcement="watching", keeps_workdir=True
    )

    def _read_facts(self):
        return self._FACTS


class Held:
    """A `flock`, which lasts until all who have it close it."""

    def __init__(self, lock):
        lock.__enter__()
        self._lock, self.holders = lock, 1

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.holders -= 1
        if not self.holders:
            self._lock.__exit__()


class Host:
    def __init__(self, name, home, cards, server, lives):
        self.name, self.home, self.server, self.lives = name, home, server, lives
        self.weather, self.credential = server.weather, name.ljust(32, "-")
        self.devices = Simulated(",".join([f"rtx-4090:{CARD_MB}"] * cards), name)
        self.thaws_s = self.cut_until_s = self.full_until_s = 0
        self._pids, self.unsynced = itertools.count(100), []
        home.mkdir()
        self._boot()

    def _boot(self):
        self.boot_id, self.booted_s = f"boot {next(self._pids)}", world.now.time_s
        self.locks, self.supervisors, self.is_on = collections.defaultdict(world.Lock), {}, True
        self._start_worker(self.boot_id)

    def _start_worker(self, boot_id):
        if self.is_on and boot_id == self.boot_id:
            self.worker, self.agent = world.Process(self), None
            self.worker.spawn(self._work)

    def _work(self):
        settings = Settings(name=self.name, address="10.0.0.1")
        agent = SteadyAgent(Context(self.home, settings, Calls(self), self, None, world.Event()))
        agent.connect()
        self.agent = agent
        agent.run()

    def take_task(self, task, argument):
        if self.agent and task == wire.LAUNCH_TASK:
            self.worker.spawn(self.agent.launch, UUID(argument))
        elif self.agent:
            self.agent.context.wake.set()

    def read(self, supervisors, running):
        cards = [self.devices.attribute(card, supervisors, running) for card in self.devices.read().cards]
        return wire.HostReading(cpus=4, ram_total_mb=64000, ram_available_mb=60000, cards=cards)

    def running(self):
        return [life for life in self.lives if life.host is self and not life.over]

    def excuse(self, why):
        self.weather.mishaps.add(why)
        for life in self.running():
            life.excuses.add(why)

    def step(self):
        """Before and after all that a worker or a supervisor does to the disk or the network."""
        if world.me() is self.worker and self.weather.strikes("worker crash"):
            self.kill_worker(world.now.chance.uniform(0.1, 20))
        elif self.weather.strikes("power cut"):
            self.cut_power(world.now.chance.uniform(0, 30))
        if self.weather.strikes("pause") or not world.me().alive:
            world.now.sleep(world.now.chance.expovariate(5))

    def check_space(self):
        if world.now.time_s < self.full_until_s:
            raise OSError(errno.ENOSPC, "No space left on device")

    def kill_worker(self, down_s):
        if self.worker.alive:
            self.weather.count("worker killed")
            self.worker.kill()
            self.agent = None
            self.weather.later(down_s, self._start_worker, self.boot_id)

    def kill_supervisor(self):
        if self.supervisors:
            self.weather.count("supervisor killed")
            self.weather.mishaps.add("supervisor killed")
            world.now.chance.choice(list(self.supervisors.values())).process.kill()

    def cut_power(self, down_s):
        if not self.is_on:
            return
        self.weather.count("power cut")
        self.excuse("power cut")
        self.is_on, self.agent, self.thaws_s = False, None, 0
        for process in (self.worker, *(one.process for one in self.supervisors.values())):
            process.kill()
        while self.unsynced:
            if os.path.exists(path := self.unsynced.pop()) and world.now.happens(0.5):
                os.unlink(path) if world.now.happens(0.5) else os.truncate(path, 0)
        # No request of one boot outlives the next's start.
        self.weather.later(2 * LONGEST_DELAY_S + down_s, self._boot)

    def spawn(self, folder, held):
        pid, one = next(self._pids), SimpleNamespace(process=world.Process(self), signalled=world.Event())
        one.pid, one.terminated, self.supervisors[pid] = pid, False, one
        one.order = wire.Order.model_validate(folder.read("order"))
        held.holders += 1
        supervisors = self.supervisors

        def supervise():
            with held:
                try:
                    self._supervise(LaunchFolder(folder.path), one)
                except OSError:
                    pass  # The real one leaves a traceback, and ends.
                finally:
                    del supervisors[pid]

        # It has the lock to give back, however soon it ends.
        one.process.spawn(supervise, even_if_killed=True)

    def signal(self, pid, number):
        self.supervisors[pid].terminated |= number == signal.SIGTERM
        self.supervisors[pid].signalled.set()

    def _supervise(self, folder, one):
        self.step()
        run = folder.read("run")
        if not run or folder.has("started"):
            return
        real = Supervisor(folder, run, {})
        try:
            folder.write(
                "started", {"boot_id": self.boot_id, "pid": one.pid, "start_ticks": 0, "at_s": now_s()}
            )
            if cause := real._cause_to_stop():
                ending = {"reason": cause[0], "detail": cause[1]}
            else:
                ending = self._run_job(folder, real, one)
        finally:
            os.close(real.log._file)
        folder.write_exit(ending)

    def _run_job(self, folder, real, one):
        """The job's command is `work SECONDS EXIT_CODE`."""
        life = Life(self, UUID(folder.path.name), one.order)
        checks.may_start(life, self.lives)
        files.check_start(life, folder, self.lives)
        self.lives.append(life)
        world.now.note(f"job {life.order.job_id} attempt {life.order.attempt} starts on {self.name}")
        if life.order.lease_s and self.weather.strikes("long partition"):
            self.weather.count("partition")
            self.cut_until_s = world.now.time_s + 45
        left_s, code, cause = float(real.run["argv"][1]), int(real.run["argv"][2]), None
        try:
            while left_s > 0 and not cause:
                line = f"{life.launch} {left_s:.2f}\n".encode()
                life.output += line
                real.log.add(line)
                if life.output.count(b"\n") % SAVE_EVERY == 1:
                    files.save(life, folder, len(life.saves))
                one.signalled.wait(min(TICK_S, left_s))
                one.signalled.clear()
                left_s -= TICK_S
                real.host_is_stopping = one.terminated
                cause = real._cause_to_stop() if left_s > 0 else None
            if cause:
                life.excuses.add(cause[0])
                world.now.sleep(world.now.chance.uniform(0, real.run["grace_s"]))
                return {"reason": cause[0], "detail": cause[1], "exit_code": 143}
            (folder.output / "result").write_text(str(life.launch))
            life.results, life.exit_code = files.read(folder.output), code
            return {"reason": "exit_code" if code else "completed", "exit_code": code}
        finally:
            life.over = True
            world.now.note(f"job {life.order.job_id} attempt {life.order.attempt} is over: {cause or code}")
