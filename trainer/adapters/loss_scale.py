"""Scales a loss up in fp16, whose small gradients would round to zero, and down again when they overflow."""

from dataclasses import dataclass

import torch

_FIRST = 2.0**14
_GROW_AFTER_STEPS = 500


@dataclass
class LossScale:
    """Unlike torch's GradScaler it skips no step: one that overflows is done again."""

    factor: float = 1
    steps_held: int = 0
    is_needed: bool = False

    @classmethod
    def for_dtype(cls, dtype: torch.dtype) -> "LossScale":
        return cls(_FIRST, is_needed=True) if dtype == torch.float16 else cls()

    def undo(self, gradients: list[torch.Tensor]) -> bool:
        """Divide gradients by the factor. Return False if they overflowed, and a lower one may mend that."""
        if not self.is_needed:
            return True
        if self.factor > 1 and not all(one.isfinite().all() for one in gradients):
            self.factor, self.steps_held = self.factor / 2, 0
            return False
        for one in gradients:
            one.div_(self.factor)
        self.steps_held += 1
        if self.steps_held == _GROW_AFTER_STEPS:
            self.factor, self.steps_held = min(_FIRST, 2 * self.factor), 0
        return True
