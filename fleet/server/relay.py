"""Passing the reads of a whole large fleet to a process that does nothing else.

Beside heartbeats, they and the lock's holder would wait for each other at every statement, and each
process would have to keep the whole fleet in memory.
"""

from functools import cache

import httpx2
from django.conf import settings

from fleet.cluster import intervals
from fleet.core.body_limits import Scope, Send
from gpufleet.connection import API

_OF_THE_WHOLE_FLEET = {"/", "/jobs", "/timeline", "/metrics", f"{API}/metrics", f"{API}/nodes"}
_OF_THE_CONNECTION = {b"connection", b"content-length", b"transfer-encoding", b"date", b"x-forwarded-for"}
_TIMEOUTS_S = {"connect": 2, "read": 30, "write": 5, "pool": 5}


@cache
def _transport() -> httpx2.AsyncHTTPTransport:
    """Not a client, which would keep one person's cookies for the next."""
    return httpx2.AsyncHTTPTransport()


async def passed_on(scope: Scope, send: Send) -> bool:
    """False if the request is for this process after all."""
    is_long = scope["method"] == "GET" and scope["path"] in _OF_THE_WHOLE_FLEET
    if not (settings.READER_PORT and is_long and intervals.last_page_pause_s() > 1):
        return False
    target = scope["path"].encode() + b"?" + scope["query_string"]
    headers = [pair for pair in scope["headers"] if pair[0] not in _OF_THE_CONNECTION]
    headers += [(b"x-forwarded-for", scope["client"][0].encode())] if scope["client"] else []
    if scope["scheme"] == "https":
        headers = [pair for pair in headers if pair[0] != b"x-forwarded-proto"]
        headers.append((b"x-forwarded-proto", b"https"))
    url = f"http://127.0.0.1:{settings.READER_PORT}"
    request = httpx2.Request(
        "GET", url, headers=headers, extensions={"target": target, "timeout": _TIMEOUTS_S}
    )
    try:
        answer = await _transport().handle_async_request(request)
        body = await answer.aread()
    except httpx2.TransportError:
        return False
    kept = [(name, value) for name, value in answer.headers.raw if name.lower() not in _OF_THE_CONNECTION]
    kept.append((b"content-length", b"%d" % len(body)))
    await send({"type": "http.response.start", "status": answer.status_code, "headers": kept})
    await send({"type": "http.response.body", "body": body})
    return True
