"""Services: the user's own command, which is given a free port."""

import re

from worker.kinds.base import StagedLaunch
from worker.kinds.command import Command


class Service(Command):
    has_port = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        argv = super().prepare(launch)
        if isinstance(launch.spec.command, str):
            return argv
        # No shell reads a list's words.
        return [re.sub(r"\$(PORT\b|\{PORT\})", str(launch.port), word) for word in argv]


KIND = Service()
