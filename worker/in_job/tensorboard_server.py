"""TensorBoard on $PORT, over a copy of other jobs' event files that is kept up to date through the server.

python -m worker.in_job.tensorboard_server FOLDER JOB...

A job that writes no event files is shown by its metrics.
"""

import hmac
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tensorboard import program, summary

from gpufleet import schemas
from gpufleet.client import Client
from gpufleet.errors import UserError
from gpufleet.files import MAX_STORED_PATH_CHARS, relative_parts
from gpufleet.service_spec import KEY_VARIABLE, PORT_VARIABLE
from gpufleet.states import JobState

COPY_EVERY_S, LONGEST_PAUSE_S = 3, 60
EVENT_FILE = "tfevents"


class Mirror:
    """Copies what one job has added to its event files since the last time."""

    def __init__(self, client: Client, job_id: int, top: Path) -> None:
        self._client, self._job_id, self._top = client, job_id, top
        self._done: set[int] = set()
        """The attempts that have ended, and have been copied."""
        self._has_event_files = False
        self._writers: dict[int, tuple[Any, str]] = {}
        """By attempt: the writer of its metrics, and their cursor."""
        self._points = 0
        self._last_error, self._rest_until_s = "", 0.0

    def update(self) -> None:
        if time.monotonic() < self._rest_until_s:
            return
        try:
            job = self._client.job(self._job_id)
            name = "".join(char if char.isalnum() or char in "=.,_-" else " " for char in job.name[:60])
            for attempt in job.attempts:
                if attempt.number not in self._done and attempt.started_at:
                    self._copy(attempt, self._top / f"{job.id} {name}".strip())
            # One that has ended may yet be retried.
            self._rest_until_s = time.monotonic() + LONGEST_PAUSE_S * job.state.ended
        except (UserError, OSError) as error:
            if str(error) != self._last_error:
                print(f"Job {self._job_id}: {error}", flush=True)
            self._last_error = str(error)

    def _copy(self, attempt: schemas.Attempt, folder: Path) -> None:
        is_live = attempt.state == JobState.RUNNING
        files: list[schemas.LiveFile] | list[schemas.Artifact] = (
            self._client.live_files(self._job_id, containing=EVENT_FILE)
            if is_live
            else self._client.artifacts(self._job_id, attempt=attempt.number)
        )
        for file in (one for one in files if EVENT_FILE in one.path.rpartition("/")[2]):
            self._has_event_files = True
            target = folder.joinpath(
                *relative_parts(file.path.removeprefix("workdir/"), MAX_STORED_PATH_CHARS)
            )
            if (had := target.stat().st_size if target.exists() else 0) < file.size_bytes:
                self._append(target, had, file.path, None if is_live else attempt.number)
        if not self._has_event_files:
            self._write_metrics(attempt.number, folder / "metrics")
        self._done |= set() if is_live else {attempt.number}

    def _append(self, target: Path, offset: int, path: str, attempt: int | None) -> None:
        if attempt is None:
            rest = self._client.read_live_file(self._job_id, path, offset)
        else:
            url, headers = f"/jobs/{self._job_id}/artifacts/{quote(path)}", {"Range": f"bytes={offset}-"}
            rest = self._client.streamed(url, params={"attempt": attempt}, headers=headers)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("ab") as file:
            file.writelines(rest)

    def _write_metrics(self, attempt: int, folder: Path) -> None:
        writer, cursor = self._writers.get(attempt, (None, "0"))
        while True:
            params = {"attempt": attempt, "cursor": cursor, "limit": 10_000}
            page = self._client.call(schemas.Metrics, "GET", f"/jobs/{self._job_id}/metrics", params=params)
            for point in page.items:
                self._points += 1
                numbers = {name: value for name, value in point.items() if type(value) in (int, float)}
                step = numbers.pop("step", self._points)
                for name in numbers.keys() - {"total_steps"}:
                    writer = writer or summary.Writer(str(folder))
                    writer.add_scalar(name, float(numbers[name]), int(step) if abs(step) < 2**62 else 0)
            self._writers[attempt] = writer, (cursor := page.end)
            if page.next is None:
                break
        if writer:
            writer.flush()


def _only_with_key(app: Any, flags: Any) -> Any:
    """Make TensorBoard's server, which has no login of its own, refuse the host's other accounts."""
    wanted = f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    def guarded(environ: dict[str, Any], start_response: Any) -> Any:
        if hmac.compare_digest(environ.get("HTTP_AUTHORIZATION", "").encode(), wanted):
            return app(environ, start_response)
        start_response("401 Unauthorized", [("Content-Type", "text/plain")])
        return [b"Open this TensorBoard at the address on its job's page.\n"]

    return program.WerkzeugServer(guarded, flags)


def main(top: Path, job_ids: list[int]) -> None:
    top.mkdir(parents=True, exist_ok=True)
    client = Client()
    mirrors = [Mirror(client, job_id, top) for job_id in job_ids]

    def keep_copying() -> None:
        while True:
            began_s = time.monotonic()
            for mirror in mirrors:
                mirror.update()
            # Many jobs, or large folders, must not keep the server and their workers busy.
            time.sleep(min(LONGEST_PAUSE_S, max(COPY_EVERY_S, 5 * (time.monotonic() - began_s))))

    threading.Thread(target=keep_copying, daemon=True).start()
    board = program.TensorBoard(server_class=_only_with_key)
    # The quicker loader is a second server, which anyone on the host could read from.
    options = ["--load_fast=false", "--reload_multifile=true", f"--reload_interval={COPY_EVERY_S}"]
    options += [
        "--reload_multifile_inactive_secs=-1",
        "--host=127.0.0.1",
        f"--port={os.environ[PORT_VARIABLE]}",
    ]
    board.configure(["tensorboard", f"--logdir={top}", *options])
    sys.exit(board.main())


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])))
