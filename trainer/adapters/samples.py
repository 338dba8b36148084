"""An example as tokens, each marked as learned or only read, and the bytes that it is stored as."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Sample:
    """Stored as 32-bit numbers: its row, its length, and its token ids with the unscored ones inverted.

    The rejected side of a preference pair follows the chosen side, in the same layout.
    """

    def __init__(self, stored: bytes) -> None:
        self.stored = stored
        numbers = np.frombuffer(stored, "<i4")
        self.row, length = map(int, numbers[:2])
        """Samples that were split from one row of the data have the same number."""
        marked, rest = numbers[2 : 2 + length], numbers[2 + length :]
        self.mask: NDArray[np.bool_] = marked >= 0
        self.ids: NDArray[np.int32] = np.where(self.mask, marked, ~marked)
        self.rejected = Sample(rest.tobytes()) if len(rest) else None

    @classmethod
    def of(
        cls, ids: Sequence[int], mask: Sequence[bool], row: int = 0, rejected: "Sample | None" = None
    ) -> "Sample":
        numbers = np.concatenate([[row, len(ids)], np.where(mask, ids, np.invert(ids))])
        return cls(numbers.astype("<i4").tobytes() + (rejected.stored if rejected else b""))

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def scored(self) -> int:
        """Count the tokens that have a loss. Nothing predicts the first one."""
        return int(self.mask[1:].sum())
