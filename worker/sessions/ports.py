"""Connecting a tunnel to a port that the job itself listens on."""

import asyncio
import contextlib

from gpufleet.tunnel.messages import Request
from gpufleet.tunnel.stream import CHUNK_BYTES, Stream, TunnelError, bridge, first_of
from worker.launch.runner import Launch

ANSWER_WITHIN_S, READ_THE_REST_WITHIN_S = 600, 300


async def connect(launch: Launch, request: Request, stream: Stream) -> None:
    port = request.port or (launch.folder.read("run") or {}).get("port")
    if not port:
        raise TunnelError(
            "The job is no service, so it has no port of its own. Name one, as LOCAL:REMOTE.", 422
        )
    supervisor = launch.supervisor()
    address = await asyncio.to_thread(launch.ports.address_of, port, supervisor.pid) if supervisor else None
    if not address:
        advice = "Start its program first, or name another port."
        raise TunnelError(f"Nothing of the job listens on port {port}. {advice}", 502)
    if request.only_check:
        return await stream.tell(ready=True)
    try:
        reader, writer = await asyncio.wait_for(asyncio.open_connection(address, port, limit=CHUNK_BYTES), 30)
    except OSError as error:
        raise TunnelError(
            f"The job's port {port} takes no connection ({error or 'timed out'}).", 502
        ) from None

    def on_traffic(is_inward: bool) -> None:
        """Count a pooled connection as a use from a request's bytes until those of its answer."""
        if request.pooled:
            launch.activity.hold(stream, ANSWER_WITHIN_S * is_inward)

    async def until_deserted() -> None:
        await stream.closed.wait()
        await asyncio.sleep(READ_THE_REST_WITHIN_S)
        writer.transport.abort()

    with contextlib.closing(writer):
        await stream.tell(ready=True)
        return await first_of(bridge(stream, reader, writer, on_traffic), until_deserted())
