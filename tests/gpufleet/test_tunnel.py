"""A tunnel's two ends, joined by queues whose messages the test may hold back."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.tunnel.stream import CHUNK_BYTES, WINDOW_BYTES, Closed, Stream


class End:
    """Closing it drops whatever has not arrived yet, as an aborted socket does."""

    def __init__(self):
        self.arriving, self.peer, self.is_closed = asyncio.Queue(), None, False

    async def send(self, message):
        if self.is_closed:
            raise Closed
        self.peer.arriving.put_nowait(message)

    async def receive(self):
        await asyncio.sleep(0)
        if self.is_closed or (message := await self.arriving.get()) is None:
            raise Closed
        return message

    async def close(self):
        for end in (self, self.peer):
            end.is_closed = True
            end.arriving.put_nowait(None)


def joined():
    one, other = End(), End()
    one.peer, other.peer = other, one
    return one, other


@settings(max_examples=15)
@given(st.lists(st.sampled_from([0, 1, 70, CHUNK_BYTES, CHUNK_BYTES + 1, WINDOW_BYTES + 5]), max_size=6))
def test_all_that_was_written_arrives_before_the_end(sizes):
    pieces = [bytes([at]) * size for at, size in enumerate(sizes)]

    async def write(stream):
        async with stream:
            for piece in pieces:
                await stream.write(piece)
            await stream.tell(eof=True)
            await stream.finish()

    async def run():
        sender, receiver = map(Stream, joined())
        writing, received = asyncio.create_task(write(sender)), []
        while data := await receiver.read_bytes():
            received.append(data)
        await writing
        return b"".join(received)

    assert asyncio.run(run()) == b"".join(pieces)


@pytest.mark.parametrize("size", [1, CHUNK_BYTES])
def test_a_reader_that_pauses_stops_its_sender_and_leaves_nothing_on_the_way(size):
    async def run():
        ends, sent = joined(), [0]
        sender, _ = map(Stream, ends)

        async def write():
            while True:
                await sender.write(bytes(size))
                sent[0] += size

        writing = asyncio.create_task(write())
        for _ in range(60_000):
            await asyncio.sleep(0)
        writing.cancel()
        return sent[0], ends[1].arriving.qsize()

    sent, on_the_way = asyncio.run(run())
    assert 0 < sent <= WINDOW_BYTES and on_the_way == 0


def test_giving_up_on_an_answer_closes_the_tunnel():
    async def run():
        ours, theirs = joined()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(Stream(ours).opened(), 0.01)
        return theirs.is_closed

    assert asyncio.run(run())
