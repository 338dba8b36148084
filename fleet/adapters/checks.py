"""Checking an adapter's weights without torch."""

import json
from pathlib import Path

import numpy as np

from gpufleet.units import MIB

MAX_HEADER_BYTES = 64 * MIB
# By type: the integer of the same width, and the exponent's bits. All of them set means NaN or infinity.
_EXPONENTS = {"F32": ("<u4", 0x7F800000), "F16": ("<u2", 0x7C00), "BF16": ("<u2", 0x7F80)}


def flaw_in_weights(path: Path) -> str:
    """Say what is wrong with a safetensors file, in words to follow its name, or return an empty string."""
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            tensors = json.loads(file.read(min(header_bytes, MAX_HEADER_BYTES)))
            tensors.pop("__metadata__", None)
            numbers = 0
            for name, tensor in tensors.items():
                (integer, exponent), (start, end) = _EXPONENTS[tensor["dtype"]], tensor["data_offsets"]
                if not 0 <= start <= end <= path.stat().st_size - 8 - header_bytes:
                    return "is cut short"
                file.seek(8 + header_bytes + start)
                for at in range(start, end, 16 * MIB):
                    bits = np.frombuffer(file.read(min(16 * MIB, end - at)), integer)
                    numbers += bits.size
                    if ((bits & exponent) == exponent).any():
                        advice = "training diverged, so lower adapter.lr"
                        return f"holds NaN or infinity in {name!a:.200}; {advice}"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return "is not a safetensors file of floating-point tensors"
    return "" if numbers else "holds no tensors"
