"""Connecting a tunnel to a port that the job itself listens on."""

import asyncio
from functools import partial

from gpufleet.tunnel.messages import Request
from gpufleet.tunnel.stream import CHUNK_BYTES, Stream, TunnelError, bridge
from worker.launch.runner import Launch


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
    try:
        await stream.tell(ready=True)
        # A pooled connection is in use from a request's bytes until those of its answer.
        on_traffic = partial(launch.activity.hold, stream) if request.pooled else lambda _: None
        return await bridge(stream, reader, writer, on_traffic)
    finally:
        writer.close()
