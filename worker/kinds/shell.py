"""Shells: the launch only sleeps, until its terminal is closed. That starts when someone first opens it."""

from gpufleet import sweeps
from gpufleet.spec import JobSpec
from gpufleet.tunnel.messages import as_argv
from gpufleet.units import MAX_DURATION_S
from gpufleet.wire import Order
from worker.kinds.base import Kind, StagedLaunch
from worker.launch import env_vars


class Shell(Kind):
    runs_own_program = is_used_by_hand = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        # A loop, so that `pkill sleep` in the terminal does not end the job.
        return ["/bin/sh", "-c", f"while :; do sleep {MAX_DURATION_S} & wait; done"]

    def terminal_program(self, spec: JobSpec, order: Order) -> list[str]:
        return as_argv(sweeps.filled_command(spec.command or [], env_vars.data_paths(order)))


KIND = Shell()
