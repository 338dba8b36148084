"""Collects a step's gradients in buckets, each of which can leave while the backward pass goes on.

This is the scheme of torch's DistributedDataParallel. That class itself can't be interrupted while it waits
for a frozen peer, nor moved to a new group, and it has no way to sum through a server.
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from ...errors import TrainingError
from ..replica import Replica

BUCKET_VALUES = 4 * 1024**2


class Gradients:
    """`flat` holds the weighted sum of the gradients, and then a tally that can travel with them.

    The tally is the weight, and for each parameter whether it got a gradient at all.
    """

    def __init__(self, replica: Replica, on_bucket: Callable[[int, int], None]) -> None:
        self._parameters, self._on_bucket = replica.parameters, on_bucket
        count = len(replica.parameters)
        self.flat = torch.zeros(replica.length + 1 + count, device=replica.device)
        # The backward pass reaches the last layers first, so they come first here, and the tally comes last.
        ends = list(accumulate(reversed(replica.sizes)))[::-1]
        self._views = [
            self.flat[end - parameter.numel() : end].view(parameter.shape)
            for parameter, end in zip(replica.parameters, ends, strict=True)
        ]
        self._edges, self._bucket_of = [0], [0] * count
        for index in reversed(range(count)):
            self._bucket_of[index] = len(self._edges) - 1
            if ends[index] - self._edges[-1] >= BUCKET_VALUES or index == 0:
                self._edges.append(ends[index])
        self._sizes = [self._bucket_of.count(bucket) for bucket in range(len(self._edges) - 1)]
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(partial(self._collect, index))
            for index, parameter in enumerate(replica.parameters)
        ]
        self.begin()

    def begin(self) -> None:
        self.flat.zero_()
        self.weight = self._scale = 0.0
        self._used = [0.0] * len(self._parameters)
        self._awaited: list[int] | None = None
        self._arrived: set[int] = set()
        self._sent = 0

    def backward(self, loss: Tensor, weight: float, last: bool) -> None:
        """Accumulate gradients, weighted in float32. Buckets are sent during the step's `last` pass."""
        self._scale = weight
        self.weight += weight
        self._awaited = list(self._sizes) if last else None
        loss.backward()

    def flush(self) -> None:
        """Send the rest: the last bucket, and any that waited for a parameter that the loss never used."""
        tally = torch.tensor([self.weight, *self._used], device="cpu")
        self.flat[self._edges[-1] :].copy_(tally)
        while self._sent < len(self._sizes):
            self._send()

    def in_model_order(self) -> Tensor:
        return torch.cat([view.flatten() for view in self._views])

    def install(self, used: list[float] | None) -> None:
        """Set each parameter's `grad`. One that no rank used gets none, so the optimizer skips it."""
        for index, (parameter, view) in enumerate(zip(self._parameters, self._views, strict=True)):
            if used is None or used[index]:
                # Fused optimizers need a gradient to be laid out as its parameter is.
                alike = parameter.dtype == view.dtype and parameter.is_contiguous()
                parameter.grad = view if alike else torch.empty_like(parameter).copy_(view)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _collect(self, index: int, parameter: Tensor) -> None:
        bucket = self._bucket_of[index]
        if bucket < self._sent:
            raise TrainingError(
                "A parameter got a second gradient in one backward pass, after its first had been sent. "
                "Pass use_reentrant=False to activation checkpointing."
            )
        if parameter.grad is not None:
            self._views[index].add_(parameter.grad.detach(), alpha=self._scale)
            parameter.grad = None
            self._used[index] = 1.0
        if self._awaited is not None and index not in self._arrived:
            self._arrived.add(index)
            self._awaited[bucket] -= 1
            # In order, because every rank must send the same buckets in the same order.
            while self._sent < len(self._sizes) - 1 and not self._awaited[self._sent]:
                self._send()

    def _send(self) -> None:
        self._sent += 1
        self._on_bucket(self._edges[self._sent - 1], self._edges[self._sent])
