"""The outer optimizers of SlowMo and DiLoCo, which treat a window's change as one gradient."""

import torch
from torch import Tensor

from gpufleet.ddp_spec import DdpSpec


class OuterOptimizer:
    def __init__(self, spec: DdpSpec) -> None:
        self._spec = spec
        self.velocity: Tensor | None = None

    def step(self, previous: Tensor, consensus: Tensor) -> Tensor:
        """Return the parameters that the next window starts from."""
        if self._spec.outer_optimizer == "none":
            return consensus
        momentum, gradient = self._spec.outer_momentum, previous - consensus
        velocity = torch.zeros_like(gradient) if self.velocity is None else self.velocity.to(gradient.device)
        self.velocity = momentum * velocity + gradient
        nesterov = self._spec.outer_optimizer == "diloco"
        direction = momentum * self.velocity + gradient if nesterov else self.velocity
        return previous - self._spec.outer_lr * direction
