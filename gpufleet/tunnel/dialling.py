"""Opening a WebSocket to the server, as a client or as a worker."""

import contextlib
import json
import ssl
from functools import cache
from urllib.parse import urlsplit

from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus, WebSocketException

from gpufleet.connection import API, Connection, is_loopback
from gpufleet.tunnel.messages import Ask, Control
from gpufleet.tunnel.stream import MAX_MESSAGE_BYTES, Closed, SocketLink, Stream, TunnelError


@cache
def _tls(connection: Connection) -> ssl.SSLContext | None:
    if not connection.url.startswith("https:"):
        return None
    trust = connection.trust()
    return trust if isinstance(trust, ssl.SSLContext) else ssl.create_default_context()


async def dial(connection: Connection, path: str, headers: dict[str, str] | None = None) -> SocketLink:
    """Connect to one of the API's sockets, or raise `TunnelError`."""
    try:
        return SocketLink(
            await connect(
                f"ws{connection.url.removeprefix('http')}{API}{path}",
                additional_headers={"Authorization": f"Bearer {connection.token}", **(headers or {})},
                ssl=_tls(connection),
                proxy=None if is_loopback(urlsplit(connection.url).hostname or "") else True,
                compression=None,
                max_size=MAX_MESSAGE_BYTES,
                close_timeout=5,
            )
        )
    except InvalidStatus as refusal:
        status = refusal.response.status_code
        try:
            detail = str(json.loads(refusal.response.body)["detail"])
        except (ValueError, KeyError, TypeError):
            detail = f"The server answered {status}. It may be too old, or its proxy may not pass WebSockets."
        raise TunnelError(detail, status) from None
    except (OSError, WebSocketException) as error:
        said = f"Can't reach the server at {connection.url} ({error or 'timed out'}). Is it running?"
        raise TunnelError(said, 503) from None


async def open_stream(connection: Connection, job_id: int, ask: Ask) -> tuple[Stream, Control]:
    """Open a tunnel into a running job. Return it with the worker's first answer."""
    link = await dial(connection, f"/jobs/{job_id}/tunnel")
    stream = Stream(link)
    with contextlib.suppress(Closed):  # `opened` says so.
        await link.send(ask.model_dump_json(exclude_defaults=True))
    return stream, await stream.opened()
