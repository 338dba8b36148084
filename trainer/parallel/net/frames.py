"""The wire format: two lengths, a JSON header and raw bytes. Nothing received is ever unpickled."""

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MAX_HEADER_BYTES = 64 * 1024**2
MAX_PAYLOAD_BYTES = 256 * 1024**3
_MAGIC = b"gfp1"
_PREFIX = struct.Struct("<4sIQ")


class BadFrame(ConnectionError):
    """The stream can't be trusted from here on."""


def no_bytes() -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device="cpu")


@dataclass(frozen=True)
class Frame:
    kind: str
    fields: dict[str, Any] = field(default_factory=dict)
    payload: Tensor = field(default_factory=no_bytes)

    def pieces(self) -> list[memoryview]:
        """Return the bytes to send. The payload is not copied, so it must not change until it is sent."""
        header = json.dumps([self.kind, self.fields], separators=(",", ":")).encode()
        head = _PREFIX.pack(_MAGIC, len(header), len(self.payload)) + header
        return [memoryview(head), self.payload.cpu().numpy().data]


def read_frame(read_into: Callable[[memoryview], int], limit_bytes: int = MAX_PAYLOAD_BYTES) -> Frame:
    """Read one frame with `read_into`, which works like a socket's `recv_into`."""

    def fill(view: memoryview) -> memoryview:
        filled = 0
        while filled < len(view):
            if not (received := read_into(view[filled:])):
                raise ConnectionResetError("the connection closed")
            filled += received
        return view

    magic, header_bytes, payload_bytes = _PREFIX.unpack(fill(memoryview(bytearray(_PREFIX.size))))
    if magic != _MAGIC:
        raise BadFrame("the other end does not speak this version of the trainer's protocol")
    if header_bytes > MAX_HEADER_BYTES or header_bytes + payload_bytes > limit_bytes:
        raise BadFrame(f"a frame of {header_bytes + payload_bytes} bytes is too large")
    try:
        header = json.loads(bytes(fill(memoryview(bytearray(header_bytes)))))
    except (ValueError, RecursionError):
        raise BadFrame("a frame's header is not JSON") from None
    match header:
        case [str(kind), dict(fields)]:
            payload = torch.empty(payload_bytes, dtype=torch.uint8, device="cpu")
            fill(payload.numpy().data)
            return Frame(kind, fields, payload)
    raise BadFrame("a frame's header is not a kind and its fields")
