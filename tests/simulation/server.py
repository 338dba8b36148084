"""The real server code, on SQLite in memory. It can be paused or killed before any statement."""

import collections
import io
from types import SimpleNamespace

import httpx2
from django.db import OperationalError, connection
from django.http import Http404

from fleet.api import root
from fleet.cluster import node_cache
from fleet.core import notify
from fleet.inventory import enrolment, history
from fleet.lifecycle import timeouts
from fleet.planning import resource_requests, snapshots
from fleet.planning.planner import Planner
from gpufleet import wire
from gpufleet.connection import ApiError, Unreachable, failure
from gpufleet.errors import UserError
from tests.simulation import world

LONGEST_DELAY_S = 12
TIMEOUT_S = 6


class Server:
    def __init__(self, weather):
        self.weather, self.hosts = weather, {}
        self.database_back_s = 0
        self.clock_error_s = 0
        self.start()

    def start(self):
        """With nothing in its memory."""
        self.process = world.Process()
        node_cache.forget()
        resource_requests._sample_in.cache_clear()
        snapshots.shared.cache_clear()
        history._open.clear()
        enrolment._first_refused.clear()
        node_cache._reading, notify.replan, notify.reforecast = world.Lock(), world.Event(), world.Event()
        self.process.spawn(self._keep, Planner().run_once, 10, notify.replan)
        self.process.spawn(self._keep, timeouts.TimeoutWatch().check, 4, world.Event())
        if world.now.happens(0.2):
            # As a leader that has been deposed and does not know it yet.
            self.process.spawn(self._keep, Planner().run_once, 10, notify.replan)

    def crash(self, down_s):
        if self.process.alive:
            self.weather.count("server killed")
            self.process.kill()
            self.weather.later(down_s, self.start)

    @staticmethod
    def _keep(step, every_s, wake):
        while True:
            wake.clear()
            try:
                step()
            except OperationalError as error:
                if "is away" not in str(error):
                    raise
            world.now.sleep(0.05)
            wake.wait(every_s)

    def before_statement(self, execute, sql, params, many, context):
        """Others may run between any two statements that are not in one transaction."""
        if world.me() is self.process:
            if not connection.in_atomic_block and sql[:5] != "BEGIN" and self.weather.strikes("pause"):
                world.now.sleep(world.now.chance.expovariate(2))
            if self.weather.strikes("server crash"):
                self.crash(world.now.chance.uniform(0.1, 20))
                raise world.Killed
            if self.weather.strikes("database crash"):
                self.weather.count("database killed")
                self.database_back_s = world.now.time_s + world.now.chance.uniform(0, 15)
            if world.now.time_s < self.database_back_s:
                raise OperationalError("The database is away.")
        return execute(sql, params, many, context)

    def put(self, message):
        """The broker."""
        task, argument, queue, _ = message
        host = self.hosts[queue]
        for _ in range(self._copies(host)):
            self.weather.later(self._delay_s(), host.take_task, task, argument)

    def call(self, work, host=None):
        """Over the network: the request may be lost, late or repeated, and so may its answer be lost."""
        answers, answered = collections.deque(), world.Event()

        def handle():
            try:
                answer = work()
            except (UserError, Http404, OperationalError) as error:
                if isinstance(error, OperationalError) and "is away" not in str(error):
                    raise
                refusal = root._on_error(None, error)
                answer = ApiError(httpx2.Response(refusal.status_code, content=refusal.content))
            if self._copies(host):
                answers.append(answer)
                self.weather.later(self._delay_s(), answered.set)

        for _ in range(self._copies(host)):
            self.weather.later(self._delay_s(), lambda: self.process.spawn(handle))
        if not answered.wait(TIMEOUT_S):
            raise Unreachable("Timed out.")
        if isinstance(answer := answers[0], ApiError):
            raise failure(str(answer), answer.status) if answer.status >= 500 else answer
        return answer

    def _copies(self, host):
        if host and host.cut_until_s > world.now.time_s:
            return 0
        if self.weather.strikes("drop"):
            self.weather.count("message dropped")
            return 0
        if self.weather.strikes("repeat"):
            self.weather.count("message repeated")
            return 2
        return 1

    def _delay_s(self):
        if self.weather.strikes("delay"):
            self.weather.count("message late")
            return world.now.chance.uniform(0, LONGEST_DELAY_S)
        return world.now.chance.uniform(0.001, 0.05)


def request_of(credential, machine, body):
    """All that the workers' routes read of a request."""
    headers = {wire.MACHINE_HEADER: machine, "Content-Length": str(len(body))}
    node = enrolment.node_of(credential)
    return SimpleNamespace(auth=node, headers=headers, body=body, read=io.BytesIO(body).read)
