"""Keeps a model's weights from the evaluation at which its loss was lowest."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from .serialization import standalone


@dataclass
class Best:
    step: int = 0
    figures: dict[str, float] = field(default_factory=dict)
    """What that evaluation measured. Empty before the first."""
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    """In RAM, so that they take nothing of a card."""

    def offer(self, step: int, figures: Mapping[str, float], model: torch.nn.Module) -> None:
        """Copy the model's weights, if `figures` has the lowest loss so far."""
        if figures["loss"] < self.figures.get("loss", math.inf):
            self.step, self.figures = step, dict(figures)
            self.weights = {name: standalone(tensor) for name, tensor in model.state_dict().items()}
