"""The least of HTTP, as the load shares its cores with the server that it measures."""

import asyncio
import json
import time
from collections import defaultdict
from typing import Any
from urllib.parse import urlsplit


class Timings:
    def __init__(self) -> None:
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.failures: list[str] = []


class Client:
    def __init__(self, url: str, timings: Timings, headers: dict[str, str]) -> None:
        self._address, self._timings = urlsplit(url), timings
        headers = {"Host": self._address.netloc, "Content-Type": "application/json", **headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    async def call(self, label: str, path: str, body: Any = None) -> bytes | None:
        """A POST if there is a body. None if it fails, which is recorded."""
        began_s, data = time.perf_counter(), b"" if body is None else json.dumps(body).encode()
        request = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1\r\n{self._headers}"
        self._idle, place = [one for one in self._idle if not one[0].at_eof()], self._address
        try:
            reader, writer = (
                self._idle.pop() if self._idle else await asyncio.open_connection(place.hostname, place.port)
            )
            writer.write(f"{request}Content-Length: {len(data)}\r\n\r\n".encode() + data)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            answer = await _read_body(reader, head)
        except (OSError, asyncio.IncompleteReadError) as error:
            self._timings.failures.append(f"{label}: {error!r}")
            return None
        self._idle.append((reader, writer))
        self._timings.seconds[label].append(time.perf_counter() - began_s)
        if not head.startswith(b"http/1.1 2"):
            self._timings.failures.append(f"{label}: {head[9:12].decode()} {answer[:100]!r}")
            return None
        return answer


async def _read_body(reader: asyncio.StreamReader, head: bytes) -> bytes:
    if b"content-length:" in head:
        return await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    parts = []
    while not parts or parts[-1]:
        parts.append((await reader.readexactly(int(await reader.readline(), 16) + 2))[:-2])
    return b"".join(parts)
