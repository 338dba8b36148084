"""Whether anyone is using a launch: connections, requests, and work on its cards or CPUs."""

import contextlib
from collections.abc import Iterator

from worker.supervisor.folder import now_s


class Activity:
    def __init__(self) -> None:
        self.sessions = 0
        self._holders: set[object] = set()
        self._used_s = now_s()

    @property
    def idle_s(self) -> float:
        return 0 if self._holders else now_s() - self._used_s

    def touch(self) -> None:
        self._used_s = now_s()

    def hold(self, holder: object, is_held: bool) -> None:
        """Note a use. While it is held, as by an open connection or an unanswered request, it lasts."""
        self.touch()
        (self._holders.add if is_held else self._holders.discard)(holder)

    @contextlib.contextmanager
    def session(self, holder: object, is_held: bool) -> Iterator[None]:
        self.sessions += 1
        self.hold(holder, is_held)
        try:
            yield
        finally:
            self.sessions -= 1
            if holder in self._holders:
                self.hold(holder, False)
