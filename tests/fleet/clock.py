"""The server's wall clock, stopped, for a test to move."""

import time
from datetime import UTC, datetime, timedelta

from django.utils import timezone

from fleet.lifecycle.timeouts import TimeoutWatch
from tests.fleet.standins import plan


class Clock:
    def __init__(clock, monkeypatch):
        clock.now = datetime.now(UTC).replace(microsecond=0)

        class Stopped(datetime):
            @classmethod
            def now(cls, tz=None):
                return clock.now.astimezone(tz)

        monkeypatch.setattr(timezone, "datetime", Stopped)
        monkeypatch.setattr(time, "time", lambda: clock.now.timestamp())

    def after(self, **length):
        return (self.now + timedelta(**length)).isoformat()

    def move(self, to=None, **length):
        """Go on to a time, or by a length of time, and do what the server would then."""
        self.now = datetime.fromisoformat(to).astimezone(UTC) if to else self.now + timedelta(**length)
        TimeoutWatch().expire(self.now, time.monotonic())
        plan()
