"""Encodes float32 vectors for sending. A payload is a tensor of bytes, and sums are always in float32."""

import math
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from gpufleet.ddp_spec import DdpSpec


def top_k(vector: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the k largest magnitudes, ascending, and the values there."""
    if k < 1:
        raise ValueError("top-k needs a k of 1 or more")
    indices = vector.abs().topk(min(k, len(vector)), sorted=False).indices.sort().values
    return indices, vector[indices]


class Codec(ABC):
    @abstractmethod
    def encode(self, vector: Tensor) -> Tensor: ...

    @abstractmethod
    def add(self, total: Tensor, payload: Tensor, scale: float = 1) -> Tensor:
        """Add the payload's vector to `total`, and return that. Raise ValueError if it does not fit."""

    def encode_sum(self, total: Tensor) -> Tensor:
        return self.encode(total)

    def decode(self, payload: Tensor, length: int) -> Tensor:
        return self.add(torch.zeros(length, device=payload.device), payload)


class Dense(Codec):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def encode(self, vector: Tensor) -> Tensor:
        return vector.to(self.dtype).view(torch.uint8)

    def add(self, total: Tensor, payload: Tensor, scale: float = 1) -> Tensor:
        return total.add_(self._values(payload, len(total)), alpha=scale)

    def decode(self, payload: Tensor, length: int) -> Tensor:
        return self._values(payload, length).float()

    def _values(self, payload: Tensor, length: int) -> Tensor:
        if len(payload) != length * self.dtype.itemsize:
            raise ValueError(f"{len(payload)} bytes are not {length} values")
        return payload.view(self.dtype)


class Sparse(Codec):
    """Sends the largest values in float32, followed by their indices."""

    def __init__(self, ratio: float = 1) -> None:
        self._ratio = ratio

    def encode(self, vector: Tensor) -> Tensor:
        return self._pack(*top_k(vector, math.ceil(self._ratio * len(vector))))

    def encode_sum(self, total: Tensor) -> Tensor:
        indices = total.nonzero().flatten()
        return self._pack(indices, total[indices])

    def add(self, total: Tensor, payload: Tensor, scale: float = 1) -> Tensor:
        if len(payload) % 8:
            raise ValueError(f"{len(payload)} bytes are not pairs of a value and an index")
        if not len(payload):
            return total
        values, indices = payload.chunk(2)
        try:
            return total.index_add_(0, indices.view(torch.int32), values.view(torch.float32), alpha=scale)
        except (IndexError, RuntimeError) as error:
            raise ValueError(f"the payload is not for a vector of {len(total)} values ({error})") from None

    @staticmethod
    def _pack(indices: Tensor, values: Tensor) -> Tensor:
        return torch.cat([values.view(torch.int32), indices.int()]).view(torch.uint8)


EXACT = Dense(torch.float32)
# The ratio matters only to the sender, so a name is all that a receiver needs.
CODECS: dict[str, Codec] = {"none": EXACT, "bf16": Dense(torch.bfloat16), "topk": Sparse()}


class ErrorFeedback:
    """Carries what compression left out into the next message, so that it is late but never lost."""

    def __init__(self, spec: DdpSpec, length: int, device: torch.device) -> None:
        self._codec = Sparse(spec.topk_ratio) if spec.compression == "topk" else CODECS[spec.compression]
        self.error = None if self._codec is EXACT else torch.zeros(length, device=device)

    def encode(self, vector: Tensor, start: int = 0) -> tuple[Tensor, Tensor | None]:
        """Return the payload for the slice that begins at `start`, and what it leaves out.

        Nothing changes until `commit`, since the message may be lost with its group.
        """
        if self.error is None:
            return self._codec.encode(vector), None
        corrected = vector + self.error[start : start + len(vector)]
        payload = self._codec.encode(corrected)
        return payload, self._codec.add(corrected, payload, -1)

    def commit(self, left_out: Tensor | None, start: int = 0, share: float = 1) -> None:
        """Keep what a sent payload left out. A rank that blends by `share` still holds the rest itself."""
        if self.error is not None and left_out is not None:
            self.error[start : start + len(left_out)].lerp_(left_out, share)

    def norm(self) -> float | None:
        return None if self.error is None else float(self.error.norm())
