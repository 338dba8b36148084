"""Holds: cards reserved for use by hand. The launch only sleeps, until the server ends it."""

from gpufleet.units import MAX_DURATION_S
from worker.kinds.base import Kind, StagedLaunch


class Hold(Kind):
    is_timed = False
    is_measured = False

    def prepare(self, launch: StagedLaunch) -> list[str]:
        return ["sleep", str(MAX_DURATION_S)]


KIND = Hold()
