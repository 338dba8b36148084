"""What is trained, as the user's `build` function describes it."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..errors import TrainingError
from ..store.cache import Dataset

_REQUIRED = ("model", "dataset", "loss", "optimizer")


@dataclass(frozen=True)
class Job:
    """The parts of a job. `lr_scheduler` takes the optimizer, and optionally the number of steps."""

    model: nn.Module
    dataset: Dataset
    optimizer: Optimizer | Callable[[list[nn.Parameter]], Optimizer]
    loss: Callable[[Any, Any], Any] | None = None
    eval_dataset: Dataset | None = None
    evaluate: Callable[[Any, Any], Mapping[str, Any]] | None = None
    lr_scheduler: LRScheduler | Callable[..., LRScheduler] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    transform: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TrainingError(f"model is a {type(self.model).__name__}. Give a torch.nn.Module.")
        _check_dataset("dataset", self.dataset)
        if self.eval_dataset is not None:
            _check_dataset("eval_dataset", self.eval_dataset)
            if not (self.loss or self.evaluate):
                raise TrainingError("eval_dataset has nothing to measure it. Give evaluate(model, batch).")
        elif self.evaluate:
            raise TrainingError("evaluate(model, batch) has no batches to run on. Give an eval_dataset.")
        for name in ("loss", "evaluate", "collate", "transform"):
            if not (getattr(self, name) is None or callable(getattr(self, name))):
                raise TrainingError(f"{name} is a {type(getattr(self, name)).__name__}. Give a function.")

    @classmethod
    def from_built(cls, built: object) -> "Job":
        if not isinstance(built, Mapping):
            raise TrainingError(
                f"The entry function returned {type(built).__name__}. "
                f"Return a dict of {', '.join(_REQUIRED)}."
            )
        known = [field.name for field in fields(cls)]
        for key in built.keys() - set(known):
            nearest = difflib.get_close_matches(str(key), known, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else f"The keys are {', '.join(known)}."
            raise TrainingError(f"The entry function returned the unknown key {key!r}. {advice}")
        if missing := [key for key in _REQUIRED if built.get(key) is None]:
            raise TrainingError(f"The entry function returned no {' and no '.join(missing)}. Add it.")
        return cls(**built)

    def make_optimizer(self, parameters: list[nn.Parameter]) -> Optimizer:
        made = self.optimizer(parameters) if callable(self.optimizer) else self.optimizer
        if not isinstance(made, Optimizer):
            raise TrainingError(f"optimizer gave a {type(made).__name__}. Return a torch.optim.Optimizer.")
        return made

    def make_scheduler(self, optimizer: Optimizer, total_steps: int) -> LRScheduler | None:
        if not callable(self.lr_scheduler):
            return self.lr_scheduler
        arguments = inspect.signature(self.lr_scheduler).parameters.values()
        needed = [a for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD]
        return self.lr_scheduler(*(optimizer, total_steps)[: max(1, len(needed))])


def _check_dataset(name: str, dataset: Any) -> None:
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not indexable or isinstance(dataset, torch.utils.data.IterableDataset):
        raise TrainingError(
            f"{name} is a {type(dataset).__name__}. Ranks share samples by index, so give a map-style "
            "data set, with __len__ and __getitem__."
        )
    if not len(dataset):
        raise TrainingError(f"{name} is empty. Check where it reads its samples from.")


def read_loss(result: Any, samples: int) -> tuple[Tensor, float, dict[str, float]]:
    """Return the mean loss, its weight and any other figures, from what a loss function gave.

    After the loss and its weight may come a dict of other means, which are charted beside the loss.
    """
    if isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[2], Mapping):
        return *loss_and_weight(result[:2], samples), {
            str(name): float(one) for name, one in result[2].items()
        }
    return *loss_and_weight(result, samples), {}


def loss_and_weight(result: Any, samples: int) -> tuple[Tensor, float]:
    """Return the mean loss and its weight, which is `samples` unless the loss function gave one."""
    loss, weight = result if isinstance(result, tuple | list) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"a tensor of shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise TrainingError(f"The loss is {found}. Give the batch's mean loss, as a tensor of one value.")
    weight = samples if weight is None else float(weight)
    if not 0 <= weight < float("inf"):
        raise TrainingError(f"The loss has the weight {weight}. Give a count, such as the batch's tokens.")
    return loss, weight
