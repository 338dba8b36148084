"""The parameter server. It works on the CPU in float32, so any devices can train together."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ..compression import Codec


class Refused(ValueError):
    """The request changed nothing."""


class ParameterServer:
    """Sums the ranks' changes, or holds parameters and applies gradients. `version` counts the updates."""

    def __init__(self, ranks: Collection[int], max_staleness: int) -> None:
        self._ranks = ranks
        self._max_staleness = max_staleness
        self.parameters = torch.zeros(0, device="cpu")
        self.version = 0

    def load(self, parameters: Tensor, version: int) -> None:
        self.parameters, self.version = parameters, version

    def add_up(self, payloads: Mapping[int, Tensor], codec: Codec, length: int) -> Tensor:
        """Return the sum of the ranks' changes. They weigh their own, so this is the average."""
        total = self._sum({rank: (payload, 1.0) for rank, payload in payloads.items()}, codec, length)
        self.version += 1
        return total

    def push(self, rank: int, payload: Tensor, codec: Codec, lr: float, based_on: int) -> bool:
        """Apply one rank's gradient at once. Return False, applying nothing, if it is too stale."""
        gradient = self._sum({rank: (payload, 1.0)}, codec, len(self.parameters))
        if self.version - based_on > self._max_staleness:
            return False
        self._descend(gradient, lr)
        return True

    def push_all(
        self, gradients: Mapping[int, tuple[Tensor, float]], codec: Codec, lr: float, max_norm: float | None
    ) -> None:
        """Apply the mean of every rank's gradient, each given with its weight."""
        if missing := set(self._ranks) - set(gradients):
            raise Refused(f"rank {min(missing)} has sent no gradient")
        mean = self._sum(gradients, codec, len(self.parameters))
        mean /= sum(weight for _, weight in gradients.values()) or 1
        if max_norm is not None:
            mean *= min(1.0, max_norm / (float(mean.norm()) + 1e-6))
        self._descend(mean, lr)

    def _descend(self, gradient: Tensor, lr: float) -> None:
        # A new tensor, because replies with the old one may still be on their way out.
        self.parameters = self.parameters.add(gradient, alpha=-lr)
        self.version += 1

    def _sum(self, payloads: Mapping[int, tuple[Tensor, float]], codec: Codec, length: int) -> Tensor:
        total = torch.zeros(length, device="cpu")
        # In rank order, so that rounding does not depend on who came first.
        for rank in sorted(payloads):
            if rank not in self._ranks:
                raise Refused(f"rank {rank} is not in the group")
            try:
                codec.add(total, *payloads[rank])
            except ValueError as error:
                raise Refused(f"rank {rank} sent the wrong length: {error}") from None
        return total
