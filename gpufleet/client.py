"""The REST client behind the CLI."""

import time
import uuid
from collections.abc import Iterator
from typing import IO, Any, TypeVar

import httpx2
from pydantic import BaseModel

from gpufleet import schemas, transfer
from gpufleet.connection import Connection, Unreachable, find_connection, send
from gpufleet.spec import JobSpec

M = TypeVar("M", bound=BaseModel)
SUBMIT_TRIES = 4


class Client:
    def __init__(self, connection: Connection | None = None) -> None:
        self.connection = connection or find_connection()
        self.http = self.connection.open()

    def request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        if params := options.get("params"):
            options["params"] = {key: value for key, value in params.items() if value is not None}
        return send(self.http, self.http.build_request(method, path, **options))

    def call(self, model: type[M], method: str, path: str, **options: Any) -> M:
        return model.model_validate_json(self.request(method, path, **options).content)

    def items(self, model: type[M], path: str, **params: Any) -> Iterator[M]:
        """Every item of a list, fetching its pages as needed."""
        while True:
            page = self.request("GET", path, params=params).json()
            yield from map(model.model_validate, page["items"])
            if page["next"] is None:
                return
            params["cursor"] = page["next"]

    def job(self, job_id: int) -> schemas.Job:
        return self.call(schemas.Job, "GET", f"/jobs/{job_id}")

    def submit(self, spec: JobSpec) -> schemas.Job:
        return self._once(schemas.Job, "/jobs", spec)

    def submit_sweep(self, spec: JobSpec) -> schemas.Sweep:
        return self._once(schemas.Sweep, "/sweeps", spec)

    def _once(self, model: type[M], path: str, spec: JobSpec) -> M:
        """Sends again after a broken connection; the key makes that one submission at most."""
        options = {"json": spec.to_json(), "headers": {"Idempotency-Key": uuid.uuid4().hex}}
        for pause_s in range(SUBMIT_TRIES - 1):
            try:
                return self.call(model, "POST", path, **options)
            except Unreachable:
                time.sleep(pause_s)
        return self.call(model, "POST", path, **options)

    def upload(self, file: IO[bytes], on_progress: transfer.OnProgress | None = None) -> schemas.Upload:
        response = transfer.upload(
            self.http, "/uploads/resumable", file, transfer.for_a_minute(), on_progress
        )
        return schemas.Upload.model_validate_json(response.content)

    def log(self, job_id: int, offset: int, attempt: int | None = None, node: str | None = None) -> bytes:
        """Up to 4 MiB of a log, from `offset`."""
        params = {"offset": offset, "attempt": attempt, "node": node, "limit": 4 * 1024**2}
        return self.request("GET", f"/jobs/{job_id}/logs", params=params).content
