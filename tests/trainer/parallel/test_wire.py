"""Frames, and the nested state that travels in them."""

import contextlib
import io
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from trainer.errors import TrainingError
from trainer.parallel import serialization
from trainer.parallel.net.frames import BadFrame, Frame, read_frame

values = st.none() | st.integers() | st.text() | st.lists(st.floats(allow_nan=False))
frames = st.builds(
    Frame,
    st.text(),
    st.dictionaries(st.text(), values, max_size=4),
    st.binary().map(lambda raw: torch.tensor(list(raw), dtype=torch.uint8)),
)


def stream(*sent):
    return b"".join(piece for frame in sent for piece in frame.pieces())


def reader(raw, at_a_time=1 << 20):
    file = io.BytesIO(raw)
    return lambda view: file.readinto(view[:at_a_time])


@given(st.lists(frames, max_size=3), st.integers(1, 50))
def test_frames_come_back_however_the_stream_is_cut_up(sent, at_a_time):
    read_into = reader(stream(*sent), at_a_time)
    for frame in sent:
        received = read_frame(read_into)
        assert (received.kind, received.fields) == (frame.kind, frame.fields)
        assert torch.equal(received.payload, frame.payload)


@given(frames, st.data())
def test_a_frame_that_ends_early_is_a_lost_connection(frame, data):
    raw = stream(frame)
    with pytest.raises(ConnectionResetError):
        read_frame(reader(raw[: data.draw(st.integers(0, len(raw) - 1))]))


@given(frames, st.data())
def test_a_damaged_frame_raises_nothing_but_a_connection_error(frame, data):
    raw = bytearray(stream(frame))
    raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    with contextlib.suppress(ConnectionError):
        assert isinstance(read_frame(reader(raw), limit_bytes=1 << 20).fields, dict)


def test_a_frame_over_the_limit_is_refused_before_it_is_read():
    head = Frame("hello", {}, torch.zeros(5000, dtype=torch.uint8)).pieces()[0]
    with pytest.raises(BadFrame, match="too large"):
        read_frame(reader(head), limit_bytes=4096)


def test_nested_state_keeps_its_types():
    tied = torch.arange(6.0).view(2, 3).bfloat16()
    plain = {0: (0.9, None), "milestones": Counter({3: 1}), "best": float("inf"), "tensor": "a name"}
    state = serialization.loads(
        serialization.dumps({"plain": plain, "tensors": [tied, tied.T, torch.tensor(1)], "f": len})
    )
    assert state["plain"] == plain and isinstance(state["plain"]["milestones"], Counter)
    assert_close(state["tensors"], [tied, tied.T, torch.tensor(1)])
    with pytest.raises(TrainingError, match="holds a set"):
        serialization.dumps({1, 2})
