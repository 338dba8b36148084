"""The error that a request ends with, in OpenAI's shape."""

from typing import Any


class RequestError(Exception):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400):
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = "server_error" if self.status >= 500 else kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def server_failure(error: Exception) -> RequestError:
    said = " ".join(str(error).split())
    return RequestError(
        f"The model server failed ({type(error).__name__}: {said:.200}). See its job's log.", status=500
    )


def unloadable(
    adapter_id: int, error: Exception, remedy: str = "Check its files and its base model."
) -> RequestError:
    said = " ".join(str(error).split())
    return RequestError(
        f"Adapter {adapter_id} can't be loaded ({said:.300}). {remedy}",
        "model",
        "adapter_not_loaded",
        500,
    )
