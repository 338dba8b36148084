"""Virtual time, and threads that take turns in an order that the seed alone decides."""

import heapq
import itertools
import random
from types import SimpleNamespace

import greenlet

EPOCH_S = 1_800_000_000
now = None
"""The world of the seed that is running. What is patched into the product finds it here."""


class Killed(BaseException):
    """Unwinds a thread of a process that got SIGKILL. The product catches only Exception."""


class Process:
    def __init__(self, machine=None):
        self.machine, self.threads, self.alive = machine, {}, True

    def spawn(self, target, *args, even_if_killed=False):
        def run():
            try:
                if self.alive or even_if_killed:
                    target(*args)
            except Killed:
                pass
            finally:
                del self.threads[thread]

        thread = greenlet.greenlet(run, now.main)
        thread.process, thread.waits = self, 0
        self.threads[thread] = None
        now.wake(thread)

    def kill(self):
        self.alive = False
        for thread in self.threads:
            now.wake(thread)


def me():
    return getattr(greenlet.getcurrent(), "process", None)


class World:
    def __init__(self, seed):
        global now
        now = self
        self.chance, self.time_s, self.story = random.Random(seed), 0.0, []
        self.main = greenlet.getcurrent()
        self._due, self._order = [], itertools.count()

    def note(self, text):
        self.story.append(f"{self.time_s:8.3f} {text}")

    def happens(self, odds):
        return self.chance.random() < odds

    def wake(self, thread, after_s=0.0):
        heapq.heappush(self._due, (self.time_s + after_s, next(self._order), thread, thread.waits))

    def sleep(self, seconds=None):
        """With None, until something wakes this thread."""
        thread = greenlet.getcurrent()
        if thread.process.alive:
            if seconds is not None:
                self.wake(thread, max(seconds, 1e-6))
            self.main.switch()
        if not thread.process.alive:
            raise Killed

    def run(self, until_s=float("inf")):
        while self._due and self._due[0][0] <= until_s:
            self.time_s, _, thread, waits = heapq.heappop(self._due)
            if thread.dead or waits != thread.waits:
                continue
            machine = thread.process.machine
            if machine and thread.process.alive and machine.thaws_s > self.time_s:
                self.wake(thread, machine.thaws_s - self.time_s + self.chance.random() / 100)
                continue
            thread.waits += 1
            thread.switch()
        if until_s != float("inf"):
            self.time_s = until_s


class Event:
    def __init__(self):
        self._is_set, self._waiting = False, []

    def is_set(self):
        return self._is_set

    def set(self):
        self._is_set = True
        for thread in self._waiting:
            now.wake(thread)

    def clear(self):
        self._is_set = False

    def wait(self, timeout=None):
        if not self._is_set:
            self._waiting.append(thread := greenlet.getcurrent())
            try:
                now.sleep(timeout)
            finally:
                self._waiting.remove(thread)
        return self._is_set


class Lock:
    def __init__(self):
        self._free = Event()
        self._free.set()

    def __enter__(self):
        while not self._free.wait():
            pass
        self._free.clear()

    def __exit__(self, *_):
        self._free.set()


def _thread(target, args=(), **_):
    return SimpleNamespace(start=lambda: me().spawn(target, *args))


threading = SimpleNamespace(Event=Event, Lock=Lock, RLock=Lock, Thread=_thread)
