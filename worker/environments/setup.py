"""The set-up stage: building a job's environment or pulling its image, under a supervisor of its own."""

import contextlib
import fcntl
import json
import os
import shutil
import site
import sys
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

import gpufleet
from gpufleet import logtext
from gpufleet.spec import JobSpec
from gpufleet.states import Reason
from gpufleet.units import MIB
from gpufleet.wire import Order
from worker.environments import containers
from worker.host.accounts import Account
from worker.launch import env_vars, jobfiles, supervision
from worker.launch.supervision import NotStarted
from worker.supervisor.folder import LaunchFolder
from worker.supervisor.processes import LAUNCH_VARIABLE

TIME_LIMIT_S = 2 * 3600
LOG_CAP_BYTES = 64 * MIB


class Built(BaseModel):
    prefix: Path
    python_path: list[str]
    said: str


@dataclass(frozen=True)
class Setup:
    home: Path
    folder: LaunchFolder
    order: Order
    spec: JobSpec
    account: Account | None
    secrets: dict[str, str] = field(repr=False)

    def pull(self, image: str) -> None:
        self._run(containers.pull(image), Path("/"), env_vars.of_account(self.account))

    def build(self, cwd: Path, inherit_by_default: bool) -> Built:
        wanted, result = self.spec.environment, self.folder.data / "environment.json"
        assert wanted
        inherits = inherit_by_default if wanted.inherit is None else wanted.inherit
        request = {
            "file": wanted.recipe,
            "is_pyproject": bool(wanted.pyproject),
            "extras": wanted.extras,
            "frozen": self.spec.workdir is None,
            "inherit": site.getsitepackages() if inherits else [],
            "gpufleet": str(Path(gpufleet.__file__).parent),
            "cache": str(self._cache()),
            "result": str(result),
        }
        env = (
            env_vars.of_account(self.account)
            | env_vars.own_variables(self.spec, self.order)
            | {"PYTHONUNBUFFERED": "1"}
        )
        self._run(
            [sys.executable, "-I", str(Path(__file__).with_name("build.py")), json.dumps(request)], cwd, env
        )
        file = jobfiles.open_inside(result, self.folder.work, self.account.uid if self.account else None)
        try:
            return Built.model_validate_json(file.read(MIB) if file else b"")
        except ValidationError:
            raise NotStarted(
                Reason.SETUP_FAILED, "Its set-up left no environment; see the set-up log."
            ) from None
        finally:
            if file:
                file.close()

    def _cache(self) -> Path:
        """Return the account's folder of environments: whoever can write one can run code as its users."""
        (self.home / "environments").mkdir(mode=0o711, exist_ok=True)
        cache = self.home / "environments" / str(self.account.uid if self.account else os.getuid())
        cache.mkdir(mode=0o700, exist_ok=True)
        if self.account:
            os.chown(cache, self.account.uid, self.account.gid)
        return cache

    def _run(self, argv: list[str], cwd: Path, env: dict[str, str]) -> None:
        """Run a set-up command under a supervisor. After a worker's restart it reruns, into the same log."""
        stage = self.folder.setup
        stage.path.mkdir(mode=0o700, exist_ok=True)
        with supervision.lock(stage) as held:
            for name in ("started", "exit"):
                (stage.path / f"{name}.json").unlink(missing_ok=True)
            run = {
                "argv": argv,
                "cwd": str(cwd),
                "env": env | {LAUNCH_VARIABLE: self.folder.path.name},
                "account": self.account and asdict(self.account),
                "cpus": self.order.cpus,
                "time_limit_s": TIME_LIMIT_S,
                "grace_s": 2,
                "log_cap_bytes": LOG_CAP_BYTES,
            }
            stage.write("run", run, durable=False)
            if stop := self.folder.read("stop"):
                raise NotStarted(Reason(stop["reason"]), stop["detail"])
            supervision.spawn(stage, held, self.secrets)
        with supervision.lock(stage):
            ending = stage.read("exit") or supervision.clean_up(stage, self.folder.path.name, lambda _: None)
        if stop := self.folder.read("stop"):
            raise NotStarted(Reason(stop["reason"]), stop["detail"])
        if ending["reason"] != Reason.COMPLETED:
            detail = f"Its environment could not be set up; see the set-up log. {self._cause(ending)}"
            raise NotStarted(Reason.SETUP_FAILED, detail, ending.get("exit_code"))

    def _cause(self, ending: dict[str, object]) -> str:
        if ending["reason"] == Reason.TIME_LIMIT:
            return f"It took over {TIME_LIMIT_S // 3600} hours."
        if ending["reason"] != Reason.EXIT_CODE:
            return str(ending["detail"])
        with self.folder.setup.log.open("rb") as log:
            log.seek(max(0, log.seek(0, os.SEEK_END) - logtext.TAIL_BYTES))
            lines = logtext.last_lines(log.read())
        return next(
            (line for line in reversed(lines) if line.lower().startswith("error")), "".join(lines[-1:])
        )


def expire(home: Path, keep_s: float) -> None:
    """Delete the environments that no job has started in for long, unless one is still running there."""
    runs = (LaunchFolder(path).read("run") or {} for path in home.glob("launches/*"))
    in_use = {env.get("VIRTUAL_ENV") for run in runs if isinstance(env := run.get("env"), dict)}
    for ready in home.glob("environments/*/*/ready"):
        prefix = ready.parent
        with contextlib.suppress(OSError):
            # The folder is its account's, so nothing in it may lead the worker elsewhere.
            lock = os.open(prefix.with_suffix(".lock"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if str(prefix) not in in_use and ready.stat().st_mtime < time.time() - keep_s:
                    shutil.rmtree(prefix.rename(prefix.with_suffix(f".{time.time_ns()}")))
            finally:
                os.close(lock)


def keep_expiring(home: Path, keep_s: float) -> None:
    while True:
        expire(home, keep_s)
        time.sleep(3600)
