"""The Python client. The CLI is built on it, and docs/api.md is its manual."""

import os
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from gpufleet import adapter_files, downloading, schemas
from gpufleet.connection import find_connection
from gpufleet.diagnostics_calls import DiagnosticsCalls
from gpufleet.jobfile import read_job_file
from gpufleet.node_calls import NodeCalls
from gpufleet.people_calls import PeopleCalls
from gpufleet.running_jobs import RunningJobs
from gpufleet.slurm import plain_runs, submitting
from gpufleet.spec import JobSpec, upload_digest
from gpufleet.uploading import Bar, Uploader, no_bar

JobLike = Mapping[str, Any] | JobSpec | str | Path
"""A job's keys, or the path of a job file."""
POLL_S = 0.5


class Client(RunningJobs, NodeCalls, DiagnosticsCalls, PeopleCalls):
    """A connection to a server. Defaults come from GPUFLEET_URL and GPUFLEET_TOKEN, or `gpufleet login`."""

    _bar: Bar

    def __init__(
        self, url: str | None = None, token: str | None = None, *, ca_cert: str | None = None
    ) -> None:
        super().__init__(find_connection(url, token, ca_cert))
        self._bar = no_bar

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.http.close()

    def submit(self, job: JobLike, *, base: str | Path = ".") -> schemas.Job:
        """Submit a job, uploading its code, data and template. Paths start from the job file, or `base`."""
        return self._once(schemas.Job, "/jobs", self._resolved(job, base))

    def submit_sweep(self, job: JobLike, *, base: str | Path = ".") -> schemas.Sweep:
        return self._once(schemas.Sweep, "/sweeps", self._resolved(job, base))

    def sbatch(
        self,
        script: str | Path,
        *arguments: str,
        options: Sequence[str] = (),
        changes: Mapping[str, Any] | None = None,
        base: str | Path = ".",
    ) -> schemas.Job | schemas.Sweep:
        """Submit a Slurm script, with the folder `base` frozen. An array gives a sweep."""
        text, name = submitting.read_script(Path(base, script)), Path(script).name
        spec, _ = submitting.job_for(self, text, name, options, arguments, changes or {}, os.environ)
        return self.submit_sweep(spec, base=base) if spec.sweep else self.submit(spec, base=base)

    def preview(self, job: JobLike, *, base: str | Path = ".") -> schemas.Preview:
        return self.call(schemas.Preview, "POST", "/jobs/preview", json=self._resolved(job, base, send=False))

    def _resolved(self, job: JobLike, base: str | Path, send: bool = True) -> dict[str, Any]:
        if isinstance(job, str | Path):
            base = Path(job).parent
            job = read_job_file(Path(job))
        spec = job if isinstance(job, JobSpec) else JobSpec.parse(dict(job))
        folder = Path(base, spec.workdir or spec.code or "").expanduser()
        plain_runs.check(spec, lambda path: plain_runs.open_local(folder / path))
        return Uploader(Path(base), self.http if send else None, self._bar).resolve(spec).to_json()

    def job(self, job_id: int) -> schemas.Job:
        return self.call(schemas.Job, "GET", f"/jobs/{job_id}")

    def jobs(
        self,
        *,
        state: Sequence[str] = (),
        owner: str | None = None,
        project: str | None = None,
        sweep: int | None = None,
        kind: str | None = None,
        search: str | None = None,
    ) -> Iterator[schemas.Job]:
        """Yield the matching jobs, newest first."""
        states = [state] if isinstance(state, str) else list(map(str, state))
        return self.items(
            schemas.Job, "/jobs", state=states, owner=owner, project=project, sweep=sweep, kind=kind, q=search
        )

    def wait(self, job_id: int, timeout_s: float | None = None) -> schemas.Job:
        """Return the job once it has ended in any way, or raise `TimeoutError`."""
        began_s = time.monotonic()
        while not (job := self.job(job_id)).state.ended:
            if timeout_s is not None and time.monotonic() > began_s + timeout_s:
                raise TimeoutError(f"Job {job_id} is still {job.state} after {timeout_s:g} s.")
            time.sleep(POLL_S)
        return job

    def cancel(self, job_id: int) -> schemas.Job:
        return self._act(job_id, "cancel")

    def cancel_matching(
        self,
        *,
        state: Sequence[str] = (),
        owner: str | None = None,
        project: str | None = None,
        sweep: int | None = None,
        search: str | None = None,
        dry_run: bool = False,
    ) -> schemas.Cancelled:
        """Cancel the queued and running jobs that match. Without `owner`, only your own do."""
        body = {"state": state, "owner": owner, "project": project, "sweep": sweep, "q": search}
        return self.call(schemas.Cancelled, "POST", "/jobs/cancel", json=body | {"dry_run": dry_run})

    def edit(self, job_id: int, changes: Mapping[str, Any]) -> schemas.Job:
        """Change a queued job in place, or a running job's `time_limit`. Keys are as for `rerun`."""
        return self.call(schemas.Job, "PATCH", f"/jobs/{job_id}", json=self._uploaded(job_id, changes))

    def retry(self, job_id: int, *, fresh: bool = False, without: Sequence[str] = ()) -> schemas.Job:
        """Queue a failed or cancelled job again: from what it saved, `without` some paths, or `fresh`."""
        return self._act(
            job_id, "retry", fresh=fresh, without=[without] if isinstance(without, str) else without
        )

    def rerun(self, job_id: int, changes: Mapping[str, Any] | None = None) -> schemas.Job:
        """Submit a copy of a job. Keys may be dotted: `{"resources.vram": "16GiB", "code": "."}`."""
        body = {"changes": self._uploaded(job_id, changes or {})}
        return self._once(schemas.Job, f"/jobs/{job_id}/rerun", body)

    def _uploaded(self, job_id: int, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return changes to a job, with the local files that they name uploaded."""
        changes = self._with_files(job_id, dict(given))
        if changes.get("code") and upload_digest(str(changes["code"])) is None:
            changes |= Uploader(Path(), self.http, self._bar).code(changes["code"])
        return changes

    def continue_adapter(self, adapter_id: int, changes: Mapping[str, Any] | None = None) -> schemas.Job:
        """Submit a job that trains on from an adapter. `changes` are settings, such as `{"steps": 200}`."""
        job_id = self.call(schemas.Adapter, "GET", f"/adapters/{adapter_id}").job_id
        dotted = {f"adapter.{key}": value for key, value in (changes or {}).items()}
        body: dict[str, dict[str, Any]] = {}
        for key, value in self._with_files(job_id, dotted).items():
            section, _, within = key.partition(".")
            body.setdefault(section, {})[within] = value
        return self.call(schemas.Job, "POST", f"/adapters/{adapter_id}/continue", json=body)

    def _with_files(self, job_id: int, changes: dict[str, Any]) -> dict[str, Any]:
        """Upload the local data and template that changes to a fine-tune name."""
        if not (adapter_files.names_files(changes) and "adapter" in (job := self.job(job_id).spec)):
            return changes
        return changes | Uploader(Path(), self.http, self._bar).changed_files(job, changes)

    def pause(self, job_id: int) -> schemas.Job:
        return self._act(job_id, "pause")

    def resume(self, job_id: int) -> schemas.Job:
        return self._act(job_id, "resume")

    def set_priority(self, job_id: int, priority: int) -> schemas.Job:
        return self._act(job_id, "priority", priority=priority)

    def bookings(self) -> list[schemas.Job]:
        """Return the bookings that are to come or under way. `submit` a hold with `start_at` to make one."""
        return list(self.items(schemas.Job, "/bookings"))

    def reclaim(self, node: str, duration: str = "8h") -> schemas.Node:
        """Take a borrowed workstation back from others' jobs, for a time."""
        return self.call(
            schemas.Node, "POST", f"/nodes/{quote(node, safe='')}/reclaim", json={"duration": duration}
        )

    def lend(self, node: str) -> schemas.Node:
        return self.call(schemas.Node, "POST", f"/nodes/{quote(node, safe='')}/lend")

    def extend(self, job_id: int, by: str) -> schemas.Job:
        """Make a hold last longer, such as by `2h`."""
        return self._act(job_id, "extend", by=by)

    def release(self, job_id: int) -> schemas.Job:
        return self._act(job_id, "release")

    def _act(self, job_id: int, action: str, **body: Any) -> schemas.Job:
        return self.call(schemas.Job, "POST", f"/jobs/{job_id}/{action}", json=body)

    def log(
        self,
        job_id: int,
        offset: int = 0,
        *,
        attempt: int | None = None,
        node: str | None = None,
        setup: bool = False,
        rank: int | None = None,
    ) -> bytes:
        """Fetch up to 4 MiB of a log, from `offset`. Below zero, that counts from the end."""
        params = {"offset": offset, "attempt": attempt, "node": node, "setup": setup, "limit": 4 * 1024**2}
        return self.request("GET", f"/jobs/{job_id}/logs", params=params | {"rank": rank}).content

    def search_log(
        self,
        job_id: int,
        text: str,
        *,
        attempt: int | None = None,
        node: str | None = None,
        setup: bool = False,
        rank: int | None = None,
    ) -> Iterator[schemas.LogLine]:
        which = {"attempt": attempt, "node": node, "rank": rank, "setup": setup}
        return self.items(schemas.LogLine, f"/jobs/{job_id}/logs/search", q=text, limit=1000, **which)

    def metrics(self, job_id: int, *, attempt: int | None = None) -> Iterator[dict[str, Any]]:
        return self._listed(f"/jobs/{job_id}/metrics", {"attempt": attempt, "limit": 10_000})

    def examples(self, job_id: int, *, attempt: int | None = None) -> schemas.DataPreview:
        """Fetch a fine-tune's first rows as its model sees them, with what was cut or skipped."""
        return self.call(schemas.DataPreview, "GET", f"/jobs/{job_id}/examples", params={"attempt": attempt})

    def artifacts(
        self, job_id: int, *, attempt: int | None = None, checkpoint: bool = False
    ) -> list[schemas.Artifact]:
        path = f"/jobs/{job_id}/artifacts"
        return list(self.items(schemas.Artifact, path, attempt=attempt, checkpoint=checkpoint, limit=1000))

    def download(
        self,
        job_id: int,
        out: str | Path,
        paths: Sequence[str] = (),
        *,
        attempt: int | None = None,
        checkpoint: bool = False,
    ) -> list[Path]:
        """Save its files in `out`: all, or only these files and folders. Any still on a node are fetched."""
        return downloading.download(self, job_id, Path(out), paths, attempt, checkpoint, self._bar)

    def download_live(
        self, job_id: int, out: str | Path, paths: Sequence[str] = (), *, node: str | None = None
    ) -> list[Path]:
        """Save a running job's files as they are now: all, or only these files and folders."""
        return downloading.download_live(self, job_id, Path(out), paths, node)

    def fetch(self, job_id: int, *, attempt: int | None = None) -> schemas.Job:
        """Have the files that an attempt left on its nodes sent to the server. This does not wait."""
        return self.call(schemas.Job, "POST", f"/jobs/{job_id}/fetch", params={"attempt": attempt})

    def delete_files(self, job_id: int) -> schemas.Job:
        """Delete an ended job's artifacts and checkpoint from the server."""
        return self.call(schemas.Job, "DELETE", f"/jobs/{job_id}/artifacts")

    def sweep(self, sweep_id: int, *, sort: str | None = None) -> schemas.Sweep:
        return self.call(schemas.Sweep, "GET", f"/sweeps/{sweep_id}", params={"sort": sort})

    def cancel_sweep(self, sweep_id: int, *, keep_best: int = 0, sort: str | None = None) -> schemas.Sweep:
        """Cancel its jobs that have not ended, but for the `keep_best` best by `sort` or by its goal."""
        body = {"keep_best": keep_best, "sort": sort}
        return self.call(schemas.Sweep, "POST", f"/sweeps/{sweep_id}/cancel", json=body)

    def retry_sweep(self, sweep_id: int) -> schemas.Sweep:
        """Queue its failed jobs again."""
        return self.call(schemas.Sweep, "POST", f"/sweeps/{sweep_id}/retry")

    def adapters(self, *, tag: str | None = None) -> Iterator[schemas.Adapter]:
        return self.items(schemas.Adapter, "/adapters", tag=tag)

    def push_adapter(self, adapter_id: int, repo: str, *, private: bool = True) -> str:
        """Upload an adapter to the Hugging Face Hub with this machine's login there. Return its address."""
        from gpufleet import hub_push

        with tempfile.TemporaryDirectory() as folder:
            self.download(self.call(schemas.Adapter, "GET", f"/adapters/{adapter_id}").job_id, folder)
            return hub_push.push(Path(folder), repo, private=private)
