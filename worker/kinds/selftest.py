"""Selftests: the trainer proves the cards that the launch was given, or the CPU."""

from gpufleet.diagnostics_spec import REPORT_FILE
from worker.kinds.base import Kind, StagedLaunch, trainer_command


class Selftest(Kind):
    needs_trainer = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        assert launch.spec.selftest
        only = ["--only", ",".join(launch.spec.selftest.only)] if launch.spec.selftest.only else []
        return trainer_command("selftest", "--report", launch.folder.output / REPORT_FILE, *only)


KIND = Selftest()
