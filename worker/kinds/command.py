"""Command jobs: the user's own command line, or a script for bash or for its own `#!`."""

import os
import re
import shutil
from pathlib import Path

from gpufleet import sweeps
from gpufleet.slurm import plain_runs
from worker.kinds.base import Kind, StagedLaunch
from worker.launch import env_vars, jobfiles
from worker.slurm import preparing

# Only the image knows whether it has bash.
_IN_AN_IMAGE = 'command -v bash > /dev/null && exec bash --norc -c "$0"; exec /bin/sh -c "$0"'
# A login shell's profile may replace PATH.
_BACK_IN_ITS_ENVIRONMENT = 'PATH=${GPUFLEET_ENVIRONMENT_PATH:+$GPUFLEET_ENVIRONMENT_PATH:}$PATH; . "$0"'


class Command(Kind):
    runs_own_program = True

    def prepare(self, launch: StagedLaunch) -> list[str]:
        spec = launch.spec
        assert spec.command is not None
        command = sweeps.filled_command(spec.command, env_vars.data_paths(launch.order))
        top = Path(spec.workdir or launch.folder.code).resolve()
        if notice := plain_runs.check(spec, lambda path: jobfiles.open_inside(top / path, top, None)):
            launch.add_notice("sbatch", notice)
        manages_itself = (
            spec.environment or spec.setup or re.search(r"\buv\b|conda|mamba|activate", str(command))
        )
        for name in () if manages_itself else ("uv.lock", "environment.yml"):
            if os.path.exists(top / name):
                said = f"Its {name} is not used: it runs with the worker's own packages"
                launch.add_notice(name, f"{said}. To have that built, give `environment: {name}`.")
        if spec.slurm:
            return preparing.prepare(launch, str(command))
        if not isinstance(command, str):
            return command
        if interpreter := sweeps.interpreter_of(command):
            script = launch.folder.data / "script"
            script.write_text(command.lstrip(), encoding="utf-8")
            is_login = re.search(r"\bbash (-\w*l|--login)", " ".join(interpreter))
            return [*interpreter, *["-c", _BACK_IN_ITS_ENVIRONMENT] * bool(is_login), str(script)]
        if spec.image:
            return ["/bin/sh", "-c", _IN_AN_IMAGE, command]
        bash = shutil.which("bash")
        return [bash, "--norc", "-c", command] if bash else ["/bin/sh", "-c", command]


KIND = Command()
