"""Following a job to its end: its log, gpufleet's notices, and a progress bar."""

import time
from collections.abc import Callable
from typing import BinaryIO, TypeVar

from rich.progress import BarColumn, Progress, SpinnerColumn, TaskProgressColumn, TextColumn

from gpufleet import describe, schemas
from gpufleet.cli.output import plain, remark, remarks
from gpufleet.client import Client
from gpufleet.connection import Unreachable
from gpufleet.errors import UserError
from gpufleet.states import JobState

T = TypeVar("T")

POLL_S = 0.25
OUTAGE_PATIENCE_S = 1800


def poll(step: Callable[[], T | None]) -> T:
    """Call `step` until it returns something, waiting out a restart of the server."""
    down_since = None
    while True:
        try:
            if result := step():
                return result
            down_since = None
        except Unreachable as error:
            if down_since is None:
                down_since = time.monotonic()
                remark(f"{error} Jobs are not affected; waiting.")
            if time.monotonic() > down_since + OUTAGE_PATIENCE_S:
                raise
        time.sleep(POLL_S)


def wait_for_all(client: Client, job_ids: list[int], timeout_s: float) -> list[schemas.Job]:
    """Return the jobs once all have ended, or as they are when the time is up."""
    deadline_s, jobs = time.monotonic() + timeout_s, [client.job(job_id) for job_id in job_ids]

    def step() -> bool:
        is_late = time.monotonic() >= deadline_s
        for at, job in enumerate(jobs):
            jobs[at] = job if job.state.ended else client.job(job.id)
            if not (jobs[at].state.ended or is_late):
                return False
        return True

    poll(step)
    return jobs


def until_running(client: Client, job_id: int) -> schemas.Job:
    """Wait until a job runs and, if it is a service, is ready. Say meanwhile why it waits, and how long."""
    said: set[str] = set()

    def step() -> schemas.Job | None:
        job = client.job(job_id)
        attempt = job.attempts[-1] if job.state == JobState.RUNNING else None
        if job.state.ended:
            see = f" `gpufleet logs {job_id}` has its output." * bool(
                job.started_at and job.state == JobState.FAILED
            )
            raise UserError(f"Job {job_id} has ended ({job.state}). {job.detail}{see}")
        if (attempt or job.placement.candidates) and job.state not in said:
            said.add(job.state)
            starts = f" {job.placement.suggestion} Starts: {describe.starts(job.eta)}." * (not attempt)
            remark(job.placement.summary + starts)
        text = "starting" if attempt else f"queued; starts: {describe.starts(job.eta)}"
        bar.update(task, description=plain(text))
        return job if attempt and attempt.started_at and (not job.service or job.service.ready) else None

    with _new_bar() as bar:
        task = bar.add_task("", total=None)
        return poll(step)


def follow_sweep(client: Client, sweep: schemas.Sweep) -> schemas.Sweep:
    def step() -> schemas.Sweep | None:
        now = client.sweep(sweep.id)
        done = sum(
            1 if one.state.ended else one.progress.step / one.progress.total_steps if one.progress else 0
            for one in now.leaderboard
        )
        bar.update(
            task, completed=done, description=f"{describe.counts(now)}; ends: {describe.finishes(now.eta)}"
        )
        if now.ended:
            return now
        time.sleep(1.25)
        return None

    with _new_bar() as bar:
        task = bar.add_task("", total=len(sweep.job_ids))
        try:
            return poll(step)
        except KeyboardInterrupt:
            remark(f"Sweep {sweep.id} goes on. `gpufleet sweeps cancel {sweep.id}` stops it.")
            raise


def _new_bar() -> Progress:
    return Progress(
        SpinnerColumn(),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TextColumn("{task.description}", markup=False),
        console=remarks,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
        disable=not remarks.is_terminal,
    )


class Follower:
    def __init__(
        self,
        client: Client,
        job_id: int,
        log: BinaryIO,
        attempt: int | None = None,
        node: str | None = None,
        offset: int = 0,
        rank: int | None = None,
    ) -> None:
        self._rank = rank
        self._client, self._job_id, self._log, self._node = client, job_id, log, node
        self._pinned = attempt is not None
        self._attempt = attempt or 0
        self._offset, self._events_seen = offset, 0
        self._line_is_open = False
        self._said_wait = ""
        self._bar = _new_bar()
        self._task = self._bar.add_task("", total=None)

    def follow(self) -> schemas.Job:
        try:
            return poll(self._step)
        except KeyboardInterrupt:
            remark(f"Job {self._job_id} goes on. `gpufleet cancel {self._job_id}` stops it.")
            raise
        finally:
            self._hide_bar()

    def _step(self) -> schemas.Job | None:
        # The state is read first: if it says ended, the log read after it is whole.
        job = self._client.job(self._job_id)
        self._say_events(before_log=True)
        if job.attempts:
            self._attempt = self._attempt or job.attempts[-1].number
            self._copy_log()
            while not self._pinned and self._attempt < job.attempts[-1].number:
                self._attempt, self._offset = self._attempt + 1, 0
                self._copy_log()
        if job.state.ended or (
            self._pinned and job.attempts[self._attempt - 1 :] and job.attempts[self._attempt - 1].ended_at
        ):
            self._say_events(before_log=False)
            return job
        self._show(job)
        return None

    def _say_events(self, before_log: bool) -> None:
        params = {"cursor": self._events_seen or None, "limit": 1000}
        for event in self._client.items(schemas.Event, f"/jobs/{self._job_id}/events", **params):
            if before_log and event.kind in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED):
                return
            self._events_seen = event.id
            if event.kind not in ("submitted", "started"):
                remark(
                    f"Job {self._job_id} failed. {event.text}"
                    if event.kind == JobState.FAILED
                    else event.text
                )

    def _copy_log(self) -> None:
        while data := self._client.log(
            self._job_id, self._offset, attempt=self._attempt, node=self._node, rank=self._rank
        ):
            self._offset += len(data)
            if self._log.isatty():
                self._hide_bar()
                self._line_is_open = not data.endswith(b"\n")
            self._log.write(data)
            self._log.flush()

    def _hide_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _show(self, job: schemas.Job) -> None:
        text = f"ends: {describe.finishes(job.eta)}"
        if job.attempts and job.attempts[-1].setting_up:
            text = f"setting up; see `gpufleet logs {job.id} --setup`"
        if job.state == JobState.QUEUED:
            text = f"queued; starts: {describe.starts(job.eta)}"
            if job.placement.candidates and not self._said_wait:
                self._said_wait = job.placement.summary
                remark(f"{job.placement.summary} {job.placement.suggestion}")
        done, total = (job.progress.step, job.progress.total_steps) if job.progress else (0, None)
        self._bar.update(self._task, description=plain(text), completed=done, total=total)
        # A job that is drawing its own bar keeps the line to itself.
        if not self._line_is_open:
            self._bar.start()


def exit_status(job: schemas.Job) -> int:
    return 0 if job.state == JobState.SUCCEEDED else job.exit_code or 1
