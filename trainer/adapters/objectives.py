"""What a row adds to its adapter's loss: cross-entropy (SFT), or a pair's preference loss (DPO)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .lora import Lora
from .samples import Sample

# SFT has only the first.
FIGURES = ("loss", "reward_margin", "reward_accuracy")


@dataclass(frozen=True)
class Dpo:
    beta: float
    reference: Lora
    """Frozen. The base with this adapter on is the model that rewards are measured against."""
    reference_key: bytes
    """The same for references that give the same probabilities."""


@dataclass(frozen=True)
class Row:
    """One example, or one preference pair, of one adapter."""

    lora: Lora
    sample: Sample
    weight: float
    """The weight in the adapter's loss of each scored token, or under DPO of the pair."""
    dropout_seed: int = 0
    dpo: Dpo | None = None
    reference_log_odds: float = 0
    """The reference's log-probability of the chosen answer, less that of the rejected one."""

    @property
    def sides(self) -> tuple[Sample, ...]:
        """Return the sequences that go through the model."""
        return (self.sample, self.sample.rejected) if self.sample.rejected else (self.sample,)

    @property
    def length(self) -> int:
        return max(map(len, self.sides))

    @property
    def token_weight(self) -> float:
        return 1 if self.sample.rejected else self.weight


def units_in(samples: Sequence[Sample], dpo: Dpo | None) -> int:
    """Count what a batch's loss is the mean over: its pairs, or its scored tokens."""
    return len(samples) if dpo else sum(sample.scored for sample in samples)


def figures(rows: Sequence[Row], token_losses: Tensor) -> Tensor:
    """Return one adapter's FIGURES, summed over these rows of it by their weights."""
    dpo = rows[0].dpo
    if dpo is None:
        return token_losses.sum()[None]
    given = torch.tensor([(row.weight, row.reference_log_odds) for row in rows], device=token_losses.device)
    margins = dpo.beta * (log_odds(rows, token_losses) - given[:, 1])
    return (torch.stack([-logsigmoid(margins), margins, margins > 0]) * given[:, 0]).sum(dim=1)


def log_odds(pairs: Sequence[Row], token_losses: Tensor) -> Tensor:
    """Return for each pair the log-probability of its chosen answer, less that of its rejected one."""
    parts = token_losses.split([side.scored for row in pairs for side in row.sides])
    chosen, rejected = torch.stack([part.sum() for part in parts]).view(-1, 2).unbind(dim=1)
    return rejected - chosen
