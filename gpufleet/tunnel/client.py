"""A client's uses of the tunnel: running a command in a job, and forwarding a local port to it."""

import asyncio
import contextlib
import queue
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from gpufleet.connection import Connection
from gpufleet.errors import UserError
from gpufleet.tunnel.dialling import open_stream
from gpufleet.tunnel.messages import Ask, Control, Data
from gpufleet.tunnel.stream import CHUNK_BYTES, Closed, Stream, TunnelError, bridge

T = TypeVar("T")
Show = Callable[[Data], Awaitable[object]]


class Lost(TunnelError):
    """The connection ended before the program did."""

    def __init__(self, job_id: int) -> None:
        said = f"The connection to job {job_id} was lost, or the job has ended."
        super().__init__(f"{said} `gpufleet status {job_id}` says which.", 503)


async def until_exit(stream: Stream, job_id: int, show: Show, skip_to: Callable[[int], object] = int) -> int:
    """Show a program's output, and return its exit status."""
    with contextlib.suppress(Closed):
        while True:
            match await stream.read():
                case Data() as data:
                    await show(data)
                case Control(exit=int(status)):
                    return status
                case Control(offset=int(offset)):
                    skip_to(offset)
                case Control() as control if control.error:
                    raise TunnelError(control.error, control.status)
    raise Lost(job_id)


async def execute(
    connection: Connection, job_id: int, ask: Ask, stdin: AsyncIterator[bytes], show: Show
) -> int:
    """Run a program in a job with no terminal, and return its exit status."""

    async def feed() -> None:
        with contextlib.suppress(Closed):
            async for data in stdin:
                await stream.write(data)
            await stream.tell(eof=True)

    stream, _ = await open_stream(connection, job_id, ask)
    async with stream:
        feeding = asyncio.create_task(feed())
        try:
            return await until_exit(stream, job_id, show)
        finally:
            feeding.cancel()


def listen_locally(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port), backlog=1024)
    except OSError as error:
        raise UserError(f"Can't listen on local port {port} ({error.strerror}). Name another.") from None


async def check_port(connection: Connection, job_id: int, ask: Ask) -> None:
    """Raise `TunnelError` unless the job listens on the port."""
    stream, _ = await open_stream(connection, job_id, ask.model_copy(update={"only_check": True}))
    await stream.close()


async def forward(
    connection: Connection,
    job_id: int,
    ask: Ask,
    listener: socket.socket,
    on_error: Callable[[TunnelError], object],
) -> None:
    """Give each local connection a tunnel to the job's port, until this is cancelled."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            stream, _ = await open_stream(connection, job_id, ask)
            async with stream:
                await bridge(stream, reader, writer)
                await stream.finish()
        except TunnelError as error:
            on_error(error)
        except asyncio.CancelledError:
            pass  # Python 3.11 would log that as an error.
        finally:
            writer.close()

    with contextlib.closing(
        await asyncio.start_server(serve, sock=listener, limit=CHUNK_BYTES, backlog=1024)
    ):
        await asyncio.Future()


@contextlib.contextmanager
def in_background(work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run a coroutine on a thread, as a notebook's own has a loop already. Leaving the block cancels it."""
    loops, over = queue.SimpleQueue[asyncio.AbstractEventLoop](), asyncio.Event()

    async def run() -> None:
        loops.put(asyncio.get_running_loop())
        await over.wait()

    (thread := threading.Thread(target=asyncio.run, args=[run()], daemon=True)).start()
    loop = loops.get()
    try:
        yield asyncio.run_coroutine_threadsafe(work, loop)
    finally:
        loop.call_soon_threadsafe(over.set)
        thread.join()


@contextlib.contextmanager
def forwarding(connection: Connection, job_id: int, ask: Ask, local_port: int) -> Iterator[int]:
    """Forward a local port during the block, and yield its number."""
    with in_background(check_port(connection, job_id, ask)) as checked:
        checked.result()
    with listen_locally(local_port) as listener:
        port = listener.getsockname()[1]
        with in_background(forward(connection, job_id, ask, listener, lambda _: None)):
            yield port
