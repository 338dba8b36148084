"""TensorBoard, from the worker's own packages."""

import sys

from worker.kinds.base import Kind, StagedLaunch


class Tensorboard(Kind):
    has_port = writes_data = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        assert launch.spec.tensorboard
        arguments = map(str, (launch.folder.data / "runs", *launch.spec.tensorboard.jobs))
        return [sys.executable, "-I", "-u", "-m", "worker.in_job.tensorboard_server", *arguments]


KIND = Tensorboard()
