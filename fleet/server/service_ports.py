"""Opening the ports at which services are reached, unless a proxy in front listens on them."""

import contextlib
import socket
from collections.abc import Iterable
from itertools import chain, islice
from urllib.parse import urlsplit

from django.conf import settings

from fleet.server import http_server
from gpufleet.errors import UserError

USUAL_PORT = 8400


def open_all(host: str, port: int, has_tls: bool) -> list[socket.socket]:
    """Listen on the services' ports, and leave in the settings those that are this server's."""
    public = urlsplit(settings.PUBLIC_URL)
    public_port = public.port or {"https": 443}.get(public.scheme, 80)
    wanted = [one for one in settings.SERVICE_PORTS if one not in (port, public_port)]
    if (public.scheme == "https", public_port) != (has_tls, port):
        settings.SERVICE_PORTS = wanted
        return []
    count = len(wanted)
    candidates: Iterable[int] = wanted
    if not settings.SERVICE_PORTS_ARE_GIVEN:
        # Each of several servers on one machine gets a block of its own, the same at every start.
        blocks = range(wanted[0], wanted[0] + 100 * count)
        start = (port - USUAL_PORT) % 100 * count
        candidates = chain(blocks[start:], blocks[:start])
    listeners = list(islice(filter(None, (_listen(host, one) for one in candidates)), count))
    settings.SERVICE_PORTS = [listener.getsockname()[1] for listener in listeners]
    return listeners


def _listen(host: str, port: int) -> socket.socket | None:
    with contextlib.suppress(UserError):
        return http_server.listen(host, port)
    return None
