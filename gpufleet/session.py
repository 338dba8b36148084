"""Requests to the REST API, with answers read into their models."""

import time
import uuid
from collections.abc import Iterator
from typing import Any, TypeVar

import httpx2
from pydantic import BaseModel

from gpufleet.connection import Connection, Unreachable, send

M = TypeVar("M", bound=BaseModel)
SUBMIT_TRIES = 4


class Session:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.http = connection.open()

    def request(self, method: str, path: str, **options: Any) -> httpx2.Response:
        """Send a request to any route. The options are those of httpx, such as `json` and `params`."""
        return send(self.http, self._built(method, path, options))

    def _built(self, method: str, path: str, options: dict[str, Any]) -> httpx2.Request:
        if params := options.get("params"):
            options["params"] = {key: value for key, value in params.items() if value is not None}
        return self.http.build_request(method, path, **options)

    def call(self, model: type[M], method: str, path: str, **options: Any) -> M:
        return model.model_validate_json(self.request(method, path, **options).content)

    def streamed(self, path: str, **options: Any) -> Iterator[bytes]:
        """Yield the body of a GET as it comes. Raise `Unreachable` if it breaks off."""
        answer = send(self.http, self._built("GET", path, options), stream=True)
        try:
            yield from answer.iter_bytes()
        except httpx2.TransportError as error:
            raise Unreachable(f"The download broke off ({error or 'timed out'}). Try again.") from None
        finally:
            answer.close()

    def items(self, model: type[M], path: str, **params: Any) -> Iterator[M]:
        """Yield every item of a list, fetching its pages as needed."""
        return map(model.model_validate, self._listed(path, params))

    def _listed(self, path: str, params: dict[str, Any]) -> Iterator[dict[str, Any]]:
        while True:
            page = self.request("GET", path, params=params).json()
            yield from page["items"]
            if page["next"] is None:
                return
            params["cursor"] = page["next"]

    def _once(self, model: type[M], path: str, body: dict[str, Any]) -> M:
        """POST, and retry after a broken connection. An idempotency key makes it one submission at most."""
        options = {"json": body, "headers": {"Idempotency-Key": uuid.uuid4().hex}}
        for pause_s in range(SUBMIT_TRIES - 1):
            try:
                return self.call(model, "POST", path, **options)
            except Unreachable:
                time.sleep(pause_s)
        return self.call(model, "POST", path, **options)
