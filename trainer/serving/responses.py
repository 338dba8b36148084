"""Writes an answer in OpenAI's formats: one object, or a stream of chunks."""

import secrets
import time
from collections.abc import Iterator
from typing import Any

from .parameters import ChatParameters, Parameters
from .service import Answer

Json = dict[str, Any]


def whole(asked: Parameters, answer: Answer, pieces: Iterator[str]) -> Json:
    text = "".join(pieces)
    if isinstance(asked, ChatParameters):
        calls = {"content": text or None, "tool_calls": answer.calls} if answer.calls else {}
        said: Json = {"message": {"role": "assistant", "content": text, **calls}}
    else:
        said = {"text": text}
    return _head(asked) | _choices(said, answer.finish_reason) | {"usage": answer.usage()}


def chunks(asked: Parameters, answer: Answer, pieces: Iterator[str]) -> Iterator[Json]:
    """Yield nothing before the first token, so that a failure to start still gets its own HTTP status."""
    is_chat, counts = isinstance(asked, ChatParameters), asked.stream_options.include_usage
    head = _head(asked) | ({"usage": None} if counts else {})
    for number, piece in enumerate(pieces):
        if is_chat and number == 0:
            yield head | _choices({"delta": {"role": "assistant", "content": ""}})
        if piece:
            yield head | _choices({"delta": {"content": piece}} if is_chat else {"text": piece})
    for index, call in enumerate(answer.calls):
        yield head | _choices({"delta": {"tool_calls": [{"index": index, **call}]}})
    yield head | _choices({"delta": {}} if is_chat else {"text": ""}, answer.finish_reason)
    if counts:
        yield head | {"choices": [], "usage": answer.usage()}


def _head(asked: Parameters) -> Json:
    prefix, kind = "cmpl", "text_completion"
    if isinstance(asked, ChatParameters):
        prefix, kind = "chatcmpl", "chat.completion.chunk" if asked.stream else "chat.completion"
    name = f"{prefix}-{secrets.token_hex(12)}"
    return {"id": name, "object": kind, "created": int(time.time()), "model": asked.model}


def _choices(said: Json, finish_reason: str | None = None) -> Json:
    return {"choices": [{"index": 0, **said, "logprobs": None, "finish_reason": finish_reason}]}
