"""Extra options for a program that embeds the engine, such as the adapter trainer."""

from dataclasses import dataclass

from .best import Best


@dataclass
class Hooks:
    best: Best | None = None
    """Keeps rank 0's best weights over the evaluations. Saved and resumed with the checkpoints."""
    starts_afresh: bool = False
    """Whether a checkpoint that no longer fits the model or the data is set aside, and not an error."""
