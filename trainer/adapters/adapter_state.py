"""One adapter in training: its data, optimizer, schedule and checkpoints, which no other touches."""

import hashlib
import json
import math
import shutil
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from gpufleet import halving
from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec

from .. import checkpoints
from ..errors import TrainingError
from ..parallel.best import Best
from . import files, results
from .base import Base
from .job_handles import PRINT_EVERY_S, JobHandle
from .lora import Lora
from .loss_scale import LossScale
from .objectives import Row, units_in
from .references import dpo_of
from .screening import screened_data
from .targets import never_called

MAX_POINTS = 1000
# A held-out example costs under half of what a trained one does, so validation takes under a tenth.
TRAINED_PER_VALIDATED = 5
_MOMENTS = ("exp_avg", "exp_avg_sq")
_STATE = "state.safetensors"


@dataclass
class Progress:
    step: int = 0
    samples: int = 0
    first_losses: list[float] = field(default_factory=list)
    last_losses: list[float] = field(default_factory=list)
    first_rewards: dict[str, list[float]] = field(default_factory=dict)
    last_rewards: dict[str, list[float]] = field(default_factory=dict)
    val_rewards: dict[str, float] = field(default_factory=dict)
    """The three reward fields hold DPO's figures besides the loss, by name."""
    points: list[dict[str, float]] = field(default_factory=list)
    """Enough of the metrics to draw the curves again after a resume."""
    val_loss: float | None = None
    validated_at: int = 0
    waiting_at: int | None = None
    """The rung at which the adapter waits to learn whether it is stopped early."""


def learning_rate(settings: AdapterSpec, step: int, total_steps: int) -> float:
    """Return the rate for a step counted from 0."""
    warmup_steps = settings.warmup_steps or math.ceil(total_steps * settings.warmup_ratio)
    if step < warmup_steps:
        return settings.lr * (step + 1) / warmup_steps
    done = (step - warmup_steps) / (total_steps - warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * left[settings.lr_schedule]


def optimizer_for(lora: Lora, settings: AdapterSpec) -> torch.optim.AdamW:
    return torch.optim.AdamW(lora.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)


class AdapterState:
    def __init__(self, handle: JobHandle, base: Base) -> None:
        self.handle, self.base = handle, base
        self.config, self.settings = handle.config, handle.config.settings
        self._said_s = self._saved_s = time.monotonic()
        self.lora = Lora(base, self.settings)
        if self.config.start_from:
            files.load_into(self.lora, self.config.start_from)
        self.dpo = dpo_of(self.config, base)
        self.data = handle.data or screened_data(handle, base)
        self._best = results.best_for(self.settings, self.data.held_out_count)
        self._outdated: Path | None = None
        self.optimizer = optimizer_for(self.lora, self.settings)
        self._batch_cards = self._cards_of_first_attempt()
        if self._batch_cards > 1:
            batches = self.settings.gradient_accumulation * self._batch_cards
            self.settings = self.settings.model_copy(update={"gradient_accumulation": batches})
        self.total_steps = self.settings.total_steps(self.data.examples)
        self.progress = Progress()
        self._log_start()
        self._resume()

    def training_rows(self) -> list[Row]:
        step = self.progress.step
        batch = [self.data.sample(number) for number in self._numbers(step)]
        weight = 1 / units_in(batch, self.dpo)
        return [
            Row(self.lora, one, weight, hash((self.settings.seed, step, n)), self.dpo)
            for n, one in enumerate(batch)
        ]

    def validation_rows(self) -> list[Row]:
        held_out = self.data.held_out()
        weight = 1 / units_in(held_out, self.dpo)
        return [Row(self.lora, sample, weight, dpo=self.dpo) for sample in held_out]

    def update(self, loss: float, **rewards: float) -> None:
        """Take the optimizer step for the accumulated gradients, and report its figures.

        If they overflowed in fp16, the step is left to be done again.
        """
        progress = self.progress
        gradients = [weights.grad for weights in self.lora.parameters() if weights.grad is not None]
        # In a shared pass, layers that are never called get zeros.
        if not gradients or not (progress.step or any(one.any() for one in gradients)):
            raise never_called()
        self._check_finite(loss, progress.step + 1)
        if not self.lora.loss_scale.undo(gradients):
            return
        norm = torch.nn.utils.clip_grad_norm_(self.lora.parameters(), self.settings.max_grad_norm)
        self._check_finite(norm.item(), progress.step + 1)
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.settings, progress.step, self.total_steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        progress.samples += len(self._numbers(progress.step))
        progress.step += 1
        tenth = min(MAX_POINTS, max(1, self.total_steps // 10))
        progress.first_losses += [loss][: tenth - len(progress.first_losses)]
        progress.last_losses = [*progress.last_losses, loss][-tenth:]
        for name, value in rewards.items():
            progress.first_rewards[name] = [*progress.first_rewards.get(name, []), value][:tenth]
            progress.last_rewards[name] = [*progress.last_rewards.get(name, []), value][-tenth:]
        self._report(progress.step % math.ceil(self.total_steps / MAX_POINTS) == 0, loss=loss, **rewards)
        if progress.step == self.total_steps or self._print_is_due():
            self._say_figures(loss=loss, **rewards)

    @property
    def validation_is_due(self) -> bool:
        step, held_out = self.progress.step, self.data.held_out_count
        affordable = TRAINED_PER_VALIDATED * held_out / self.settings.samples_per_step
        every = self.settings.eval_every or math.ceil(max(self.total_steps / 20, affordable))
        if not held_out or step == self.progress.validated_at:
            return False
        return step % every == 0 or step == self.total_steps or self._rung is not None

    def validated(self, loss: float, **rewards: float) -> None:
        progress = self.progress
        self._check_finite(loss, progress.step)
        progress.val_loss, progress.validated_at, progress.waiting_at = loss, progress.step, self._rung
        progress.val_rewards = rewards
        if self._best:
            self._best.offer(progress.step, {"loss": loss, **rewards}, self.lora)
        point = {f"val_{name}": value for name, value in rewards.items()}
        self._report(True, val_loss=loss, **point, **({} if self._rung is None else {"rung": self._rung}))
        self._say_figures(validation_loss=loss, **rewards)

    def checkpoint_if_due(self) -> None:
        if self.progress.step and time.monotonic() >= self._saved_s + self.settings.checkpoint_every:
            self.checkpoint()

    def checkpoint(self) -> None:
        tensors = dict(self.lora.state_dict())
        for name, weights in self.lora.named_parameters():
            # A module that no pass has called has no moments yet.
            held = self.optimizer.state.get(weights) or {one: torch.zeros_like(weights) for one in _MOMENTS}
            tensors |= {f"{name}.{moment}": held[moment] for moment in _MOMENTS}
        state = {
            "of": self._fingerprint(),
            "total_steps": self.total_steps,
            "progress": asdict(self.progress),
            "batch_cards": self._batch_cards,
            "loss_scale": asdict(self.lora.loss_scale),
        }
        if self._best and self._best.weights:
            tensors |= {f"best.{name}": weights for name, weights in self._best.weights.items()}
            state["best"] = {"step": self._best.step, "figures": self._best.figures}
        if self._outdated:  # It would be taken for this one, if it is of the same step.
            shutil.rmtree(self._outdated, ignore_errors=True)
            self._outdated = None
        with checkpoints.writing(self.config.checkpoints, self.progress.step, state) as folder:
            save_file(tensors, folder / _STATE)
        self._saved_s = time.monotonic()

    def save(self, measured: dict[str, Any]) -> None:
        progress, data = self.progress, self.data
        ends = {
            "first": {"loss": progress.first_losses, **progress.first_rewards},
            "last": {"loss": progress.last_losses, **progress.last_rewards},
        }
        validation = {} if progress.val_loss is None else {"loss": progress.val_loss, **progress.val_rewards}
        summary = {
            **results.conclude(self.lora, self.settings, progress.step, ends, validation, self._best),
            "stopped_early": progress.step < self.total_steps,
            "samples": progress.samples,
            **data.facts(),
            **measured,
        }
        files.save(self.config.out, self.config.name, self.lora, self.base, self.config.settings, summary)
        data.save_template(self.config.out)
        self.handle.say(results.in_words(summary))

    @property
    def _rung(self) -> int | None:
        return (
            halving.rung_at(self.progress.step, self.total_steps)
            if self.config.early_stopping_group
            else None
        )

    def _numbers(self, step: int) -> list[int]:
        return self.data.numbers(step, self.settings.samples_per_step)

    def _cards_of_first_attempt(self) -> int:
        """Return how many cards' batches make a step. A run that resumes on other cards keeps its steps."""
        found = checkpoints.latest(self.config.checkpoints)
        is_own = found and found[1].get("of") == self._fingerprint()
        return int(found[1].get("batch_cards", 1)) if found and is_own else self.config.batch_cards

    def _log_start(self) -> None:
        data, device = self.data, self.base.device
        self.handle.say(data.in_words())
        if self.config.early_stopping_group and not data.held_out_count:
            self.handle.say("With nothing held out, it can't be stopped early. Set adapter.validation.")
        for note in filter(None, [*results.opening_notes(self.config, self.lora), self.base.layout]):
            self.handle.say(note)
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        count = sum(weights.numel() for weights in self.lora.parameters())
        self.handle.say(f"Training {count:,} parameters for {self.total_steps:,} steps on {where}")

    def _resume(self) -> None:
        found = checkpoints.latest(self.config.checkpoints)
        if found and (misfit := self._misfit(*found)):
            self._outdated = found[0]
            self.handle.say(f"Its checkpoint is of {misfit}, so it starts afresh.")
        elif found:
            self._load(*found)
            self.handle.say(f"Resuming from the checkpoint of step {self.progress.step}")
        self.handle.report(
            *self.progress.points, {"step": self.progress.step, "total_steps": self.total_steps}
        )

    def _misfit(self, folder: Path, state: dict[str, Any]) -> str:
        """Say why a checkpoint can't be resumed. A new release may make other examples of the same data."""
        if state.get("of") != self._fingerprint():
            return "other data or settings"
        # Release 0.1.0 noted the number of steps only in the points.
        noted = (one["total_steps"] for one in (state, *state["progress"]["points"]) if "total_steps" in one)
        total_steps = next(noted, self.total_steps)
        if total_steps != self.total_steps or state["progress"]["step"] > self.total_steps:
            return f"a run of {total_steps:,} steps, and this one has {self.total_steps:,}"
        with safe_open(folder / _STATE, "pt") as file:
            names = file.keys()
            shapes = {name: file.get_slice(name).get_shape() for name in names}
        if any(shapes.get(name) != list(own.shape) for name, own in self.lora.state_dict().items()):
            return "an adapter on other layers"
        return ""

    def _load(self, folder: Path, state: dict[str, Any]) -> None:
        self.progress = Progress(**state["progress"])
        self.lora.loss_scale = LossScale(**state.get("loss_scale", {}))
        tensors, names = load_file(folder / _STATE), list(self.lora.state_dict())
        self.lora.load_state_dict({name: tensors[name] for name in names})
        moments = {
            number: {"step": torch.tensor(float(self.progress.step))}
            | {moment: tensors[f"{name}.{moment}"] for moment in _MOMENTS}
            for number, (name, _) in enumerate(self.lora.named_parameters())
        }
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        if "best" in state:
            self._best = Best(**state["best"], weights={name: tensors[f"best.{name}"] for name in names})

    def _fingerprint(self) -> str:
        """Hash the settings, data and base revision that a checkpoint must match.

        Settings at their defaults are left out, so that a new one doesn't outdate old checkpoints.
        """
        settings = self.config.settings.model_dump(
            mode="json", exclude={*FILE_SETTINGS, "schedule", "offload", "shard"}, exclude_defaults=True
        )
        parts = [settings, *self.data.hashes, self.base.revision]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _report(self, keep: bool, **values: float) -> None:
        point = {"step": self.progress.step, "total_steps": self.total_steps, **values}
        self.handle.report(point)
        self.progress.points += [point] if keep else []

    def _say_figures(self, **figures: float) -> None:
        named = (f"{name.replace('_', ' ')} {value:.4f}" for name, value in figures.items())
        self.handle.say("  ".join([f"step {self.progress.step}/{self.total_steps}", *named]))

    def _check_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            other = (
                ", or use another precision, as some models overflow fp16" * self.lora.loss_scale.is_needed
            )
            raise TrainingError(
                f"Training diverged at step {step}: its loss is not finite. Lower adapter.lr{other}."
            )

    def _print_is_due(self) -> bool:
        due = time.monotonic() > self._said_s + PRINT_EVERY_S
        self._said_s = time.monotonic() if due else self._said_s
        return due
