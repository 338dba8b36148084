"""What a program that embeds the engine, such as the adapter trainer, may ask of it beyond the job."""

from dataclasses import dataclass

from .best import Best


@dataclass
class Hooks:
    best: Best | None = None
    """Rank 0 offers it the model at each evaluation, and it is saved and resumed with the checkpoints."""
    starts_afresh: bool = False
    """Whether a checkpoint that no longer fits the model or the data is set aside, and not an error."""
