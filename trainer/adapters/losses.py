"""The cross-entropy of each scored token, with logits for only a chunk of tokens at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint


def from_logits(logits: Tensor, labels: Tensor, weights: Tensor | int) -> Tensor:
    return cross_entropy(logits.float(), labels, reduction="none") * weights


def through_frozen_head(
    head: torch.nn.Module, hidden: Tensor, labels: Tensor, weights: Tensor, chunk: int
) -> Tensor:
    """Return each token's weighted loss, from its input to the head. The head runs once each way."""
    losses: Tensor = _FrozenHead.apply(hidden, head, labels, weights, chunk)  # type: ignore[no-untyped-call]
    return losses


def through_trained_head(
    head: torch.nn.Module, hidden: Tensor, labels: Tensor, weights: Tensor, chunk: int
) -> Tensor:
    """Return each token's weighted loss. The backward pass makes each chunk's logits again."""

    def of_chunk(part: Tensor, *targets: Tensor) -> Tensor:
        return from_logits(head(part), *targets)

    chunks = zip(*(each.split(chunk) for each in (hidden, labels, weights)), strict=True)
    return torch.cat([checkpoint(of_chunk, *one, use_reentrant=False) for one in chunks])


class _FrozenHead(torch.autograd.Function):
    """A token's loss depends on its own input alone. So its gradient is taken at once, and scaled later."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: torch.nn.Module, labels: Tensor, weights: Tensor, chunk: int
    ) -> Tensor:
        losses: list[Tensor] = []
        gradients: list[Tensor] = []
        # In fp16 the gradients of unlikely tokens' logits would round to zero.
        lift = 256 if hidden.dtype == torch.float16 else 1
        for part, own_labels in zip(hidden.detach().split(chunk), labels.split(chunk), strict=True):
            with torch.set_grad_enabled(hidden.requires_grad):
                own = from_logits(head(part.requires_grad_(hidden.requires_grad)), own_labels, lift)
                gradients += torch.autograd.grad(own.sum(), part) if hidden.requires_grad else []
            losses.append(own.detach())
        weights = weights / lift
        if gradients:
            ctx.save_for_backward(torch.cat(gradients), weights)
        return torch.cat(losses) * weights

    @staticmethod
    def backward(ctx: Any, factors: Tensor) -> tuple[Tensor, None, None, None, None]:
        gradients, weights = ctx.saved_tensors
        return gradients.mul_((factors * weights)[:, None]), None, None, None, None
