"""Data-parallel jobs: the trainer runs the user's `build` function on each of the node's cards."""

from worker.kinds.base import Kind, StagedLaunch, trainer_command


class Ddp(Kind):
    needs_trainer = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        return trainer_command("parallel", launch.write_job_file())


KIND = Ddp()
