"""What a rank's training thread is doing, and the thread that tells the coordinator about it."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from .stack_alarm import stack_alarm
from .stalls import GIL_SHARE, Pulse

_PULSES_PER_TIMEOUT = 6
_FRAMES_SHOWN = 40


@dataclass
class Exchanging:
    """Whether a group's thread is in an exchange. Its rank may then be held up inside a CUDA call."""

    began_s: float | None = None
    ended_s: float = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.began_s = time.monotonic()
        try:
            yield
        finally:
            self.ended_s, self.began_s = time.monotonic(), None


class Activity:
    """Times the stretches that the training thread works between two signs of progress."""

    def __init__(self) -> None:
        self.thread_id, self.native_thread_id = threading.get_ident(), threading.get_native_id()
        self.exchanging = Exchanging()
        self.in_batch = False
        """Whether the thread is in the user's code for a batch, so that leaving it changes no state."""
        self._state = "excused"
        self._since_s = time.monotonic()
        self._ticks = 0
        self._kinds: set[str] = set()
        self._is_first = False
        self._longest_s = {False: 0.0, True: 0.0}

    def begin_batch(self, kind: str) -> None:
        """Note progress. The first batch of a `kind` may compile, so it is timed apart from the rest."""
        self._enter("busy")
        self._is_first, self.in_batch = kind not in self._kinds, True
        self._kinds.add(kind)

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Mark a wait for peers."""
        return self._being("waiting")

    def excused(self) -> contextlib.AbstractContextManager[None]:
        """Mark work that may take any time, such as writing a checkpoint."""
        return self._being("excused")

    def rest(self) -> None:
        """Stop the clock until the next batch."""
        self._enter("excused")
        self.in_batch = False

    def pulse(self, stack_after_s: float) -> Pulse:
        state, since_s, began_s, now_s = self._state, self._since_s, self.exchanging.began_s, time.monotonic()
        busy_s = now_s - max(since_s, self.exchanging.ended_s) if state == "busy" and not began_s else 0
        waiting_s = now_s - min(since_s if state == "waiting" else now_s, began_s or now_s)
        frame = sys._current_frames().get(self.thread_id) if busy_s > stack_after_s else None
        stack = "".join(traceback.format_stack(frame, _FRAMES_SHOWN)) if frame else ""
        longest = self._longest_s
        return Pulse(self._ticks, busy_s, waiting_s, self._is_first, longest[False], longest[True], stack)

    @contextlib.contextmanager
    def _being(self, state: str) -> Iterator[None]:
        if threading.get_ident() != self.thread_id:
            yield
            return
        before = self._state
        self._enter(state)
        try:
            yield
        finally:
            self._enter(before)

    def _enter(self, state: str) -> None:
        now_s = time.monotonic()
        if self._state == "busy":
            self._longest_s[self._is_first] = max(self._longest_s[self._is_first], now_s - self._since_s)
        self._since_s, self._state = now_s, state
        self._ticks += 1


def send_pulses(
    activity: Activity, send: Callable[[Pulse], None], dump_to: int, timeout_s: float, over: threading.Event
) -> None:
    """Send pulses until `over` is set.

    A call that holds the GIL stops this thread too. The training thread then writes its own stack to the
    file descriptor `dump_to`.
    """
    with stack_alarm(activity.native_thread_id, dump_to) as set_alarm:
        while not over.is_set():
            set_alarm(GIL_SHARE * timeout_s)
            send(activity.pulse(stack_after_s=timeout_s / 2))
            over.wait(min(1, timeout_s / _PULSES_PER_TIMEOUT))
