"""Command jobs: the user's own command line, or a script for sh."""

from gpufleet import sweeps
from worker.kinds.base import Kind, StagedLaunch
from worker.launch import env_vars


class Command(Kind):
    def prepare(self, launch: StagedLaunch) -> list[str]:
        assert launch.spec.command is not None
        command = sweeps.filled_command(launch.spec.command, env_vars.data_paths(launch.order))
        return ["/bin/sh", "-c", command] if isinstance(command, str) else command


KIND = Command()
