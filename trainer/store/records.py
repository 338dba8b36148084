"""A sample as bytes: its tensors in one block that may live on any device, and the rest beside it."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Enough for any dtype to be viewed in place.
ALIGNMENT = 16


@dataclass(frozen=True)
class Record:
    """`head` is a pickle. It never leaves the process that made it, or that process's own scratch file."""

    head: bytes
    body: Tensor

    @property
    def nbytes(self) -> int:
        return len(self.head) + len(self.body)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.blocks = [torch.empty(0, dtype=torch.uint8, device="cpu")]
        self._size = 0

    def persistent_id(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return None
        block = torch.zeros(-(-value.nbytes // ALIGNMENT) * ALIGNMENT, dtype=torch.uint8, device="cpu")
        block[: value.nbytes].view(value.dtype).view(value.shape).copy_(value.detach())
        self.blocks.append(block)
        self._size += len(block)
        return self._size - len(block), value.nbytes, value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, head: bytes, body: Tensor) -> None:
        super().__init__(io.BytesIO(head))
        self._body = body

    def persistent_load(self, where: Any) -> Tensor:
        start, size, dtype, shape = where
        return self._body[start : start + size].view(dtype).view(shape)


def to_record(sample: object) -> Record:
    packer = _Packer(head := io.BytesIO())
    packer.dump(sample)
    return Record(head.getvalue(), torch.cat(packer.blocks))


def from_record(record: Record, device: torch.device) -> Any:
    """Rebuild a sample as a copy, so that a transform that works in place can't change what is stored."""
    body = record.body.to(device, copy=True, non_blocking=device.type == "cuda")
    return _Unpacker(record.head, body).load()
