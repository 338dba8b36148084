"""Whether anyone is using a launch: connections, requests, and work on its cards or CPUs."""

import contextlib
from collections.abc import Iterator

from worker.supervisor.folder import now_s


class Activity:
    def __init__(self) -> None:
        self.sessions = 0
        self._held_until_s: dict[object, float] = {}
        self._used_s = now_s()

    @property
    def idle_s(self) -> float:
        return max(0, now_s() - max([self._used_s, *self._held_until_s.copy().values()]))

    def touch(self) -> None:
        self._used_s = now_s()

    def hold(self, holder: object, for_s: float) -> None:
        """Note a use, which lasts for this long or until the same holder's next."""
        self._held_until_s[holder] = now_s() + for_s

    @contextlib.contextmanager
    def session(self, holder: object, for_s: float) -> Iterator[None]:
        self.sessions += 1
        self.hold(holder, for_s)
        try:
            yield
        finally:
            self.sessions -= 1
            self._used_s = max(self._used_s, min(now_s(), self._held_until_s.pop(holder)))
