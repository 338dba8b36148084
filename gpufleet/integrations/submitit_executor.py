"""`submitit.AutoExecutor(cluster="gpufleet")`. It needs no disk that the hosts share.

A call runs as a batch script, so that within the job submitit finds itself on Slurm, and needs no plugin.
Its pickle travels with the frozen folder, and its result comes back as an artifact.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import submitit
from submitit.core.core import InfoWatcher
from submitit.core.utils import DelayedSubmission, FailedSubmissionError, JobPaths

from gpufleet.errors import UserError

if TYPE_CHECKING:
    from gpufleet.client import Client

FOLDER = ".submitit"
"""Within the job's own folder."""
WARNING_S = 90
_SCRIPT = """#!/bin/bash
export SUBMITIT_EXECUTOR=slurm
own=$SLURM_JOB_ID
[ -z "$SLURM_ARRAY_JOB_ID" ] || own=${{SLURM_ARRAY_JOB_ID}}_$SLURM_ARRAY_TASK_ID
# A call that was queued again has saved a newer one.
call={folder}/${{own}}_submitted.pkl
[ -e "$call" ] || cp "{folder}/${{SLURM_ARRAY_TASK_ID:-0}}.pkl" "$call"
exec srun --unbuffered --open-mode=append --output="{folder}/${{own}}_%t_log.out" {errors} \\
    python -u -m submitit.core._submit "$PWD/{folder}"
"""
_OPTIONS = {
    "name": "--job-name={}",
    "timeout_min": "--time={}",
    "nodes": "--nodes={}",
    "tasks_per_node": "--ntasks-per-node={}",
    "cpus_per_task": "--cpus-per-task={}",
    "gpus_per_node": "--gpus-per-node={}",
}
_STATES = {"queued": "PENDING", "running": "RUNNING", "succeeded": "COMPLETED"}


@cache
def _client() -> "Client":
    from gpufleet.client import Client

    return Client()


@cache
def _id_of(job_id: str) -> int:
    """Return gpufleet's id for submitit's, which in an array is `FIRST_INDEX`."""
    first, _, index = job_id.partition("_")
    return _ids_from(int(first))[int(index)] if index else int(first)


@cache
def _ids_from(first: int) -> list[int]:
    return _client().sweep(_client().job(first).sweep_id or 0).job_ids


class Watcher(InfoWatcher):
    def get_info(self, job_id: str, mode: str = "standard") -> dict[str, str]:
        from gpufleet.connection import Unreachable

        try:
            job = _client().job(_id_of(job_id))
        except Unreachable:
            return {"State": "UNKNOWN"}
        state = "TIMEOUT" if job.reason == "time_limit" else _STATES.get(job.state, job.state.upper())
        return {"JobID": str(job.id), "State": state, "Detail": job.detail}

    def get_state(self, job_id: str, mode: str = "standard") -> str:
        return self.get_info(job_id, mode)["State"]


class GpufleetJob(submitit.Job[Any]):
    watcher = Watcher()
    _results_timeout_s = 0
    fetched_folders: Sequence[str] = ()
    """Of the job's own folder, what is copied to `home` when it ends."""
    home = Path()
    _is_fetched = False

    def cancel(self, check: bool = True) -> None:
        with contextlib.suppress(*() if check else (UserError,)):
            _client().cancel(_id_of(self.job_id))

    def done(self, force_check: bool = False) -> bool:
        """Tell whether the job has ended. If it has, its results and logs are here."""
        if not (self._is_fetched or self.paths.result_pickle.exists()):
            if not self.watcher.is_done(self.job_id):
                return False
            self._fetch()
            self._is_fetched = True
        return True

    def _fetch(self) -> None:
        client, job_id = _client(), _id_of(self.job_id)
        places = {FOLDER: self.paths.folder} | {name: self.home / name for name in self.fetched_folders}
        job, listed = client.job(job_id), [Path(one.path) for one in client.artifacts(job_id)]
        self.paths.folder.mkdir(parents=True, exist_ok=True)
        for name, target in reversed(places.items()):  # The result comes last, as it says that all is here.
            if any(path.is_relative_to(f"workdir/{name}") for path in listed) or any(
                one.kept for one in job.attempts
            ):
                with tempfile.TemporaryDirectory() as saved:
                    client.download(job_id, saved, [f"workdir/{name}"])
                    shutil.copytree(Path(saved, "workdir", name), target, symlinks=True, dirs_exist_ok=True)
        if job.detail and not self.paths.result_pickle.exists():
            with self.paths.stderr.open("a") as errors:
                errors.write(f"gpufleet job {job_id} {job.state}: {job.detail}\n")


class GpufleetExecutor(submitit.Executor):
    """Besides submitit's shared parameters, it takes `job`, `code` and `fetch`: see docs/integrations.md."""

    job_class = GpufleetJob

    def __init__(self, folder: str | Path, max_num_timeout: int = 3) -> None:
        super().__init__(folder)
        self.max_num_timeout = max_num_timeout

    @classmethod
    def affinity(cls) -> int:
        """Be chosen only by name, so that installing gpufleet moves nobody's jobs."""
        return -1

    @classmethod
    def _valid_parameters(cls) -> set[str]:
        return {*_OPTIONS, "mem_gb", "stderr_to_stdout", "job", "code", "fetch"}

    def _internal_update_parameters(self, **given: Any) -> None:
        if unknown := sorted(given.keys() - self._valid_parameters()):
            raise ValueError(
                f"gpufleet has no parameter {unknown[0]}; it has {', '.join(self._valid_parameters())}"
            )
        super()._internal_update_parameters(**given)

    def _internal_process_submissions(self, calls: list[DelayedSubmission]) -> list[submitit.Job[Any]]:
        given, code = self.parameters, Path(self.parameters.get("code", ".")).resolve()
        with tempfile.TemporaryDirectory() as folder:
            pickles = [Path(folder, f"{index}.pkl") for index in range(len(calls))]
            for call, path in zip(calls, pickles, strict=True):
                call.set_timeout(given.get("timeout_min", 0), self.max_num_timeout)
                call.dump(path)
            try:
                names = self._submit(code, pickles)
            except UserError as error:
                raise FailedSubmissionError(str(error)) from None
            tasks = range(given.get("nodes", 1) * given.get("tasks_per_node", 1))
            jobs = [GpufleetJob(self.folder, name, tasks) for name in names]
            for job, path in zip(jobs, pickles, strict=True):
                job.fetched_folders, job.home = given.get("fetch", ()), code
                job.paths.folder.mkdir(parents=True, exist_ok=True)
                shutil.move(path, job.paths.submitted_pickle)
        return list(jobs)

    def _submit(self, code: Path, pickles: list[Path]) -> list[str]:
        """Return submitit's ids of the new jobs."""
        from gpufleet.slurm.submitting import job_for
        from gpufleet.uploading import Uploader

        client, given = _client(), self.parameters
        options = [form.format(given[name]) for name, form in _OPTIONS.items() if name in given]
        options += ["--output=/dev/null", *[f"--array=0-{len(pickles) - 1}"] * (len(pickles) > 1)]
        if given.get("mem_gb"):
            options.append(f"--mem={round(given['mem_gb'] * 1024)}")
        if given.get("timeout_min"):
            name = os.environ.get("SUBMITIT_PREEMPT_SIGNAL", "USR2")
            options.append(f"--signal={name}@{min(WARNING_S, given['timeout_min'] * 30)}")
        errors = "" if given.get("stderr_to_stdout") else f'--error="{FOLDER}/${{own}}_%t_log.err"'
        changes = dict(given.get("job", {}))
        if changes.keys() & {"code", "workdir", "command"}:
            raise UserError(
                "`job` can't set code, workdir or command. The parameter `code` names the folder to send."
            )
        if len(pickles) == 1:
            changes = {key: value for key, value in changes.items() if key not in ("max_parallel", "goal")}
        if "outputs" in changes:
            changes["outputs"] = [*changes["outputs"], f"{FOLDER}/"]
        logs = JobPaths.get_first_id_independent_folder(self.folder).resolve()
        added = {f"{FOLDER}/{path.name}": path for path in pickles}
        changes |= Uploader(code, client.http).code(".", added, without=[logs] * (logs != code))
        script = _SCRIPT.format(folder=FOLDER, errors=errors)
        spec, _ = job_for(client, script, "submitit", options, [], changes, {})
        if not spec.sweep:
            return [str(client.submit(spec).id)]
        first = client.submit_sweep(spec).job_ids[0]
        return [f"{first}_{index}" for index in range(len(pickles))]
