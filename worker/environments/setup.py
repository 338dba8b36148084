"""The set-up stage: building an environment, pulling an image or running `setup`, under a supervisor."""

import contextlib
import fcntl
import io
import json
import os
import shutil
import site
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gpufleet import logtext, sweeps
from gpufleet.spec import JobSpec
from gpufleet.states import Reason
from gpufleet.units import MIB
from gpufleet.wire import Order
from worker.environments import containers
from worker.environments.engines import Engine
from worker.host.accounts import Account
from worker.launch import env_vars, jobfiles, supervision
from worker.launch.supervision import NotStarted
from worker.supervisor.folder import LaunchFolder
from worker.supervisor.processes import LAUNCH_VARIABLE

M = TypeVar("M", bound=BaseModel)
TIME_LIMIT_S = 2 * 3600
LOG_CAP_BYTES = 64 * MIB


class Built(BaseModel):
    prefix: Path
    python_path: list[str]
    variables: dict[str, str]
    said: str


class _Image(BaseModel):
    entries: list[str] | None


class _Exported(BaseModel):
    variables: dict[str, str]


@dataclass(frozen=True)
class Setup:
    home: Path
    folder: LaunchFolder
    order: Order
    spec: JobSpec
    account: Account | None
    secrets: dict[str, str] = field(repr=False)

    def pull(self, engine: Engine, image: str) -> dict[str, str]:
        """Pull an image. Return its own variables."""
        argv = containers.pull(engine, image, self._result_file)
        self._run(argv, Path("/"), env_vars.of_account(self.account))
        entries = (entry.partition("=") for entry in self._result(_Image).entries or ())
        return {name: value for name, _, value in entries}

    def build(self, cwd: Path, inherit_by_default: bool) -> Built:
        wanted = self.spec.environment
        assert wanted
        inherits = inherit_by_default if wanted.inherit is None else wanted.inherit
        request = {
            "file": wanted.recipe,
            "kind": wanted.kind,
            "extras": wanted.extras,
            "frozen": self.spec.workdir is None,
            "inherit": site.getsitepackages() if inherits else [],
            "cache": str(self._cache()),
            "project": str(self.folder.project),
        }
        env = env_vars.of_account(self.account) | env_vars.own_variables(self.spec, self.order)
        self._run(self._command("build", request), cwd, env | {"PYTHONUNBUFFERED": "1"})
        return self._result(Built)

    def run_lines(
        self, cwd: Path, enter: Callable[[list[str]], tuple[list[str], dict[str, str]]]
    ) -> dict[str, str]:
        """Run the job's `setup` where `enter` puts a command. Return the variables that it set."""
        lines = sweeps.filled_command(self.spec.setup or "", env_vars.data_paths(self.order))
        request = {"lines": lines, "layer": str(self.folder.data / "layer"), "secrets": list(self.secrets)}
        argv, env = enter(["/usr/bin/env", *self._command("setup_lines", request)])
        self._run(argv, cwd, env)
        return self._result(_Exported).variables

    def _command(self, program: str, request: dict[str, Any]) -> list[str]:
        request = request | {"result": str(self._result_file)}
        return [
            sys.executable,
            "-I",
            "-m",
            f"worker.environments.{program}",
            json.dumps(request, ensure_ascii=False),
        ]

    @property
    def _result_file(self) -> Path:
        return self.folder.data / "environment.json"

    def _result(self, model: type[M]) -> M:
        file = jobfiles.open_inside(
            self._result_file, self.folder.work, self.account.uid if self.account else None
        )
        try:
            with file or io.BytesIO() as opened:
                return model.model_validate_json(opened.read(MIB))
        except ValidationError:
            raise NotStarted(
                Reason.SETUP_FAILED, "Its set-up left no environment; see the set-up log."
            ) from None
        finally:
            self._result_file.unlink(missing_ok=True)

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
    in_use = os.pathsep.join(str(env.get("PATH")) for run in runs if isinstance(env := run.get("env"), dict))
    for ready in home.glob("environments/*/*/ready"):
        prefix = ready.parent
        with contextlib.suppress(OSError):
            # The folder is its account's, so nothing in it may lead the worker elsewhere.
            lock = os.open(prefix.with_suffix(".lock"), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if f"{prefix}/bin" not in in_use and ready.stat().st_mtime < time.time() - keep_s:
                    shutil.rmtree(prefix.rename(prefix.with_suffix(f".{time.time_ns()}")))
            finally:
                os.close(lock)


def keep_expiring(home: Path, keep_s: float) -> None:
    while True:
        expire(home, keep_s)
        time.sleep(3600)
