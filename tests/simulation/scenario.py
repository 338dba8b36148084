"""One seed: a small fleet works through bad weather, the weather clears, and all must be accounted for."""

import contextlib
import shutil
import sqlite3
from functools import cache, partial

from django.conf import settings
from django.db import connection

from fleet import lifecycle, submission
from fleet.accounts.models import User
from fleet.accounts.tokens import digest_of
from fleet.inventory.models import Node
from fleet.jobs.models import Job
from fleet.lifecycle import node_actions
from gpufleet import wire
from gpufleet.connection import ApiError, Unreachable
from gpufleet.spec import JobSpec
from tests.simulation import checks, world
from tests.simulation.host import Host
from tests.simulation.server import Server
from tests.simulation.weather import Weather

STORM_S = 45
# A node that has handed a job back is avoided for up to ten minutes.
PATIENCE_S = 1500


@cache
def _empty_database():
    connection.connection.backup(copy := sqlite3.connect(":memory:"))
    return copy


class Scenario:
    def __init__(self, seed):
        self.world = world.World(seed)
        self.weather, self.lives, self.acknowledged, self.unsent = Weather(), [], [], 0
        self.server = self.world.server = Server(self.weather)
        self.hosts = []

    def play(self):
        _empty_database().backup(connection.connection)
        try:
            with connection.execute_wrapper(self.server.before_statement):
                self._set_up()
                self._storm()
                self._calm()
        finally:
            self._clear_away()

    def _set_up(self):
        chance, self.admin = self.world.chance, User.objects.create(username="admin", is_superuser=True)
        (settings.HOME / "hosts").mkdir()
        for name in ("ash", "birch", "cedar")[: chance.choice([2, 2, 2, 3])]:
            host = Host(name, settings.HOME / "hosts" / name, chance.choice([1, 2]), self.server, self.lives)
            node = Node.objects.create(name=name, credential_digest=digest_of(host.credential))
            self.hosts.append(host)
            self.server.hosts[wire.queue_name(node.pk)] = host
        self.world.run(1)

    def _storm(self):
        chance, later = self.world.chance, self.weather.later
        self.weather.is_calm = False
        for number in range(chance.randint(2, 5)):
            self.unsent += 1
            later(chance.uniform(0, STORM_S / 2), self._submit, number)
        for _ in range(chance.randint(0, 4)):
            later(chance.uniform(0, STORM_S), self.weather.befall, self.server, chance.choice(self.hosts))
        for _ in range(chance.randint(0, 2)):
            later(chance.uniform(0, STORM_S), self._interfere, chance.choice(self.hosts))
        for until_s in (STORM_S / 3, 2 * STORM_S / 3, STORM_S + 1):
            self.world.run(until_s)
            checks.books_agree()
        self.weather.is_calm = True
        self.world.run(STORM_S + 5)
        checks.cache_agrees()

    def _calm(self):
        while self.unsent or not checks.is_quiet(self.hosts):
            assert self.world.time_s < PATIENCE_S, "the fleet did not heal"
            for node in Node.objects.exclude(cordon_reason="", quarantine_reason=""):
                self.weather.later(0, self._ask, partial(node_actions.uncordon, node, self.admin))
            self.world.run(self.world.time_s + 5)
        checks.all_is_accounted_for(self.acknowledged, self.lives, self.weather.mishaps)

    def _submit(self, number):
        chance = self.world.chance
        resources = chance.choice([{}, {"gpus": 1}, {"gpus": 1}, {"vram": "7GiB"}, {"vram": "12GiB"}])
        spec = {
            "command": ["work", str(chance.choice([0.1, 3, 10, 20, 45])), str(chance.choice([0, 0, 0, 3]))],
            "resources": resources | {"nodes": chance.choice([1, 1, 1, 1, 2])},
            "retries": chance.choice([0, 0, 2]),
            "preemptible": chance.random() < 0.2,
            "priority": chance.choice([10, 50, 90]),
            "after": self.acknowledged[-1:] if chance.random() < 0.15 else [],
            "resume_workdir": chance.random() < 0.5,
            "grace": 2,
        }
        send = partial(submission.submit, self.admin, JobSpec.parse(spec), f"key {number}")
        while not (job := self._ask(send)):
            pass
        self.world.note(f"job {job.pk} is {spec}")
        self.acknowledged.append(job.pk)
        self.unsent -= 1

    def _interfere(self, host):
        node, action = Node.objects.get(name=host.name), self.world.chance.randrange(3)
        if action == 0 and self.acknowledged:
            job = Job.objects.get(pk=self.world.chance.choice(self.acknowledged))
            did, work = "cancelled", partial(lifecycle.cancel, job, self.admin)
        elif action == 1:
            did, work = "drained", partial(node_actions.drain, node, self.admin, "upkeep", 3)
        elif not node.online:
            did, work = "declared dead", partial(node_actions.declare_dead, node, self.admin)
        else:
            return
        self.world.note(f"{did}: {work.args[0]}")
        self.weather.mishaps.add(did)
        self._ask(work)

    def _ask(self, work):
        with contextlib.suppress(Unreachable, ApiError):
            return self.server.call(work)

    def _clear_away(self):
        self.weather.is_calm = True
        self.weather.process.kill()
        self.server.process.kill()
        for host in self.hosts:
            for process in (host.worker, *(one.process for one in host.supervisors.values())):
                process.kill()
        self.world.run()
        for folder in (settings.HOME / "hosts", settings.MEDIA_ROOT):
            shutil.rmtree(folder, ignore_errors=True)
