"""The data-parallel engine, for a training loop of your own.

    run = Run(model, dataset, optimizer, policy="cadence", epochs=3)
    for inputs, targets in run:
        run.step(cross_entropy(model(inputs), targets))

In a job, the script runs once for each card of each node. Off the fleet it is one process.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import ValidationError

from gpufleet.ddp_spec import DdpSpec
from gpufleet.errors import InvalidInput

__all__ = ["Run"]

_ALIAS = "_gpufleet_trainer"


def _ours(module: str) -> ModuleType:
    """Import a module of our trainer under another name, since the script may have its own `trainer`."""
    if _ALIAS not in sys.modules:
        path = Path(__file__).parents[1] / "trainer" / "__init__.py"
        spec = importlib.util.spec_from_file_location(_ALIAS, path)
        assert spec is not None and spec.loader is not None
        sys.modules[_ALIAS] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[_ALIAS])
    return importlib.import_module(f"{_ALIAS}.parallel.{module}")


class Run:
    """Iterate it for this rank's batches, which come on `device`, and call `step` with each one's loss.

    `options` are those of a job's `ddp:` section. The model is moved to `device` at once, and holds the
    trained parameters when the loop ends. Where `is_lead` is true, save it.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        dataset: Any,
        optimizer: torch.optim.Optimizer,
        *,
        lr_scheduler: Any = None,
        eval_dataset: Any = None,
        evaluate: Callable[[Any, Any], Mapping[str, Any]] | None = None,
        collate: Callable[[list[Any]], Any] | None = None,
        transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        try:
            self._spec = DdpSpec.model_validate(options)
        except ValidationError as error:
            raise InvalidInput.from_pydantic(error.errors()) from None
        self._job = _ours("job").Job(
            model, dataset, optimizer, None, eval_dataset, evaluate, lr_scheduler, collate, transform
        )
        self._place, device = _ours("script").own_place()
        self.device: torch.device = device
        self.is_lead: bool = self._place.rank == 0
        self._engine: Any = None
        model.to(device)

    def __iter__(self) -> Iterator[Any]:
        if self._engine is not None:
            raise RuntimeError(
                "One pass over a Run covers all its epochs. Set epochs, and loop over it once."
            )
        with _ours("script").as_rank(self._place, self._spec) as session:
            self._engine = _ours("engine").Engine(self._job, self._spec, session, self.device)
            yield from self._engine.batches()

    def step(self, loss: torch.Tensor, weight: float | torch.Tensor | None = None) -> None:
        """Train on a batch, in place of `backward`, the optimizer's and scheduler's `step`, and `zero_grad`.

        `loss` is the batch's mean, and `weight` what it is the mean over, if not samples.
        """
        if self._engine is None:
            raise RuntimeError("step was called outside the loop. Call it once for each batch of the Run.")
        self._engine.step((loss, weight))
