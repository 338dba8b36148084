"""Dialling back to the server with a ticket, and serving what it then asks for.

All sessions share one event loop on a thread of its own, so none can hold up a heartbeat.
"""

import asyncio
import contextlib
import logging
import math
import threading
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import cached_property
from uuid import UUID

from gpufleet import wire
from gpufleet.tunnel import dialling
from gpufleet.tunnel.messages import DIAL_PATH, TICKET_HEADER, Request
from gpufleet.tunnel.stream import Stream, TunnelError
from worker.client import Server
from worker.launch.runner import Launch
from worker.sessions import live_files, ports, programs

log = logging.getLogger(__name__)
MOST_PER_LAUNCH, MOST_FILE_READERS = 512, 64
_TARGETS: dict[str, Callable[[Launch, Request, Stream], Awaitable[None]]] = {
    "exec": programs.run_command,
    "terminal": programs.attach,
    "ssh": programs.serve_ssh,
    "port": ports.connect,
}
_OF_FILES = {"list": live_files.list_files, "read": live_files.read_file}


class Dialler:
    def __init__(self, server: Server, find: Callable[[UUID], Launch | None]) -> None:
        self._server, self._find = server, find
        self._tasks: set[asyncio.Task[None]] = set()
        self._file_readers = Counter[UUID]()

    @cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="sessions", daemon=True).start()
        return loop

    def dial(self, ticket: str) -> None:
        def start() -> None:
            self._tasks.add(task := self._loop.create_task(self._session(ticket)))
            task.add_done_callback(self._tasks.discard)

        self._loop.call_soon_threadsafe(start)

    async def _session(self, ticket: str) -> None:
        headers = {TICKET_HEADER: ticket, wire.MACHINE_HEADER: self._server.machine}
        try:
            link = await dialling.dial(self._server.connection, DIAL_PATH, headers)
            raw = await link.receive()
        except (TunnelError, ConnectionError) as error:
            # A ticket is sent again until it is used, so a refusal is usual.
            return log.debug("A tunnel was not opened: %s", error)
        async with Stream(link) as stream:
            with contextlib.suppress(ConnectionError):
                try:
                    await self._serve(Request.model_validate_json(raw), stream)
                except TunnelError as refusal:
                    await stream.tell(error=str(refusal), status=refusal.status)
                except ConnectionError:
                    raise
                except Exception as error:
                    log.exception("A session failed; the others go on.")
                    said = f"The node failed with {type(error).__name__}. Its worker's log has the rest."
                    await stream.tell(error=said, status=502)
            await stream.finish()
        return None

    async def _serve(self, request: Request, stream: Stream) -> None:
        launch = self._find(request.launch)
        if launch is None or launch.ending:
            raise TunnelError("The job has just ended.", 410)
        if not launch.folder.has("started"):
            raise TunnelError("The job is still being set up. Try again once it runs.")
        if request.target in _OF_FILES:
            return await self._serve_files(launch, request, stream)
        if launch.activity.sessions >= MOST_PER_LAUNCH:
            raise TunnelError(f"The job has {MOST_PER_LAUNCH} connections open. Close some.", 429)
        with launch.activity.session(stream, 0 if request.pooled else math.inf):
            return await _TARGETS[request.target](launch, request, stream)

    async def _serve_files(self, launch: Launch, request: Request, stream: Stream) -> None:
        """Serve a reader, who neither counts as using the job nor takes its owner's connections."""
        if self._file_readers[launch.id] >= MOST_FILE_READERS:
            raise TunnelError(f"{MOST_FILE_READERS} of the job's files are being read. Try again soon.", 503)
        self._file_readers[launch.id] += 1
        try:
            await _OF_FILES[request.target](launch, request, stream)
        finally:
            self._file_readers -= Counter([launch.id])
