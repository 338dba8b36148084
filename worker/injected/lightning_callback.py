"""A Lightning callback that reports a run's progress, which its bar for one epoch does not show.

Unless TensorBoard gets the run's metrics, it reports those too. sitecustomize.py loads it under a name for
each of Lightning's two packages.
"""

import contextlib
import importlib
import json
import math
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any

_PACKAGE = "pytorch_lightning" if "pytorch_lightning" in __name__ else "lightning.pytorch"
_Callback: Any = importlib.import_module(_PACKAGE).Callback
# Progress is reported every second at first, and later at this share of the time so far.
_SPACING = 0.001


@contextlib.contextmanager
def _harmless() -> "Iterator[None]":
    """The script never asked for this callback, so no error in it may end the training."""
    try:
        yield
    except Exception as error:
        warnings.warn(f"gpufleet can't report this run's progress: {error!r}", stacklevel=1)


class Progress(_Callback):  # type: ignore[misc]
    def __init__(self) -> None:
        self._path = os.environ.get("GPUFLEET_METRICS_FILE", os.devnull)
        self._began_s = self._due_s = time.monotonic()
        self._step = self._read_bytes = 0
        self._script_reports_progress = False
        self._reported: dict[str, float] = {}

    @_harmless()
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        batches, together = trainer.num_training_batches, trainer.accumulate_grad_batches
        # `global_step` counts the steps of every optimizer, where the total counts batches.
        self._step = trainer.global_step
        if batches < math.inf:
            self._step = trainer.current_epoch * math.ceil(batches / together) + math.ceil(
                (index + 1) / together
            )
        total = trainer.estimated_stepping_batches
        if 0 < self._step <= total < math.inf and (time.monotonic() >= self._due_s or self._step == total):
            self._due_s = time.monotonic() + max(1, (time.monotonic() - self._began_s) * _SPACING)
            self._write(trainer, {"total_steps": total})
        if trainer.log_every_n_steps and not self._step % trainer.log_every_n_steps:
            self._report_metrics(trainer)

    @_harmless()
    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._report_metrics(trainer)

    on_train_end = on_validation_end = on_test_end = on_train_epoch_end

    def _report_metrics(self, trainer: Any) -> None:
        """Report those that have changed. Every rank asks for them, as that may average over the ranks."""
        if trainer.sanity_checking or any(
            type(one).__name__ == "TensorBoardLogger" for one in trainer.loggers
        ):
            return
        values = {name: float(one) for name, one in trainer.callback_metrics.items() if _is_scalar(one)}
        if changed := {name: one for name, one in values.items() if one != self._reported.get(name)}:
            self._write(trainer, changed)
        self._reported = values

    def _write(self, trainer: Any, values: "dict[str, float]") -> None:
        if not trainer.is_global_zero:
            return
        with open(self._path, "a+b") as file:
            file.seek(self._read_bytes)
            self._script_reports_progress |= b'"total_steps"' in file.read()
            if not (self._script_reports_progress and "total_steps" in values):
                file.write(json.dumps({"step": self._step, **values}).encode() + b"\n")
            self._read_bytes = file.tell()


def _is_scalar(value: Any) -> bool:
    return isinstance(value, (int, float)) or (hasattr(value, "numel") and value.numel() == 1)
