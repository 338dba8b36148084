"""One adapter in training: its data, optimizer, schedule and checkpoints, which no other touches."""

import hashlib
import json
import math
import statistics
import time
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from gpufleet import halving
from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec

from .. import checkpoints
from ..errors import TrainingError
from . import files
from .base import Base
from .data import Data
from .lora import Lora
from .scoring import Row
from .seats import Seat

PRINT_EVERY_S = 2.0
MAX_POINTS = 1000
# A held-out example costs under half of what a trained one does, so validation takes under a tenth.
TRAINED_PER_VALIDATED = 5
_MOMENTS = ("exp_avg", "exp_avg_sq")


class Stopped(Exception):
    """The job asked to stop before its first step."""


@dataclass
class Progress:
    step: int = 0
    samples: int = 0
    first_losses: list[float] = field(default_factory=list)
    last_losses: list[float] = field(default_factory=list)
    points: list[dict[str, float]] = field(default_factory=list)
    """Enough of the metrics to draw the curves again after a resume."""
    val_loss: float | None = None
    validated_at: int = 0
    waiting_at: int | None = None
    """The rung whose verdict it awaits."""


def learning_rate(settings: AdapterSpec, step: int, total_steps: int) -> float:
    """For a step counted from 0."""
    if step < settings.warmup_steps:
        return settings.lr * (step + 1) / settings.warmup_steps
    done = (step - settings.warmup_steps) / (total_steps - settings.warmup_steps)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * left[settings.lr_schedule]


def optimizer_for(lora: Lora, settings: AdapterSpec) -> torch.optim.AdamW:
    return torch.optim.AdamW(lora.parameters(), settings.lr, weight_decay=settings.weight_decay, fused=True)


class Member:
    def __init__(self, seat: Seat, base: Base) -> None:
        self.seat, self.base = seat, base
        self.ticket, self.settings = seat.ticket, seat.ticket.settings
        self._said_s = self._saved_s = time.monotonic()
        self.lora = Lora(base, self.settings)
        if self.ticket.start_from:
            files.load_into(self.lora, self.ticket.start_from)
        self.data = Data.of(self.ticket, base, self._while_tokenising)
        self.optimizer = optimizer_for(self.lora, self.settings)
        self.total_steps = self.settings.total_steps(self.data.examples)
        self.progress = Progress()
        self._introduce()
        self._resume()

    @property
    def batch_tokens(self) -> int:
        """The size of pass that its memory was estimated for."""
        return self.settings.batch_size * self.data.max_length

    def training_rows(self) -> list[Row]:
        step = self.progress.step
        batch = [self.data.sample(number) for number in self.data.numbers(step)]
        weight = 1 / sum(sample.scored for sample in batch)
        return [
            Row(self.lora, one, weight, hash((self.settings.seed, step, n))) for n, one in enumerate(batch)
        ]

    def validation_rows(self) -> list[Row]:
        held_out = self.data.held_out()
        weight = 1 / sum(sample.scored for sample in held_out)
        return [Row(self.lora, sample, weight) for sample in held_out]

    def update(self, loss: float) -> None:
        """Finish the step whose gradients it holds."""
        progress = self.progress
        norm = torch.nn.utils.clip_grad_norm_(self.lora.parameters(), self.settings.max_grad_norm)
        self._check_finite(loss + norm.item(), progress.step + 1)
        self.optimizer.param_groups[0]["lr"] = learning_rate(self.settings, progress.step, self.total_steps)
        self.optimizer.step()
        self.optimizer.zero_grad()
        progress.samples += len(self.data.numbers(progress.step))
        progress.step += 1
        tenth = min(MAX_POINTS, max(1, self.total_steps // 10))
        progress.first_losses += [loss][: tenth - len(progress.first_losses)]
        progress.last_losses = [*progress.last_losses, loss][-tenth:]
        self._report(progress.step % math.ceil(self.total_steps / MAX_POINTS) == 0, loss=loss)
        if progress.step == self.total_steps or self._may_speak():
            self.seat.say(f"step {progress.step}/{self.total_steps}  loss {loss:.4f}")

    @property
    def validation_is_due(self) -> bool:
        step, held_out = self.progress.step, self.data.held_out_count
        affordable = TRAINED_PER_VALIDATED * held_out / self.settings.samples_per_step
        every = self.settings.eval_every or math.ceil(max(self.total_steps / 20, affordable))
        if not held_out or step == self.progress.validated_at:
            return False
        return step % every == 0 or step == self.total_steps or self._rung is not None

    def validated(self, loss: float) -> None:
        progress = self.progress
        self._check_finite(loss, progress.step)
        progress.val_loss, progress.validated_at, progress.waiting_at = loss, progress.step, self._rung
        self._report(True, val_loss=loss, **({} if self._rung is None else {"rung": self._rung}))
        self.seat.say(f"step {progress.step}/{self.total_steps}  validation loss {loss:.4f}")

    def checkpoint_if_due(self) -> None:
        if self.progress.step and time.monotonic() >= self._saved_s + self.settings.checkpoint_every:
            self.checkpoint()

    def checkpoint(self) -> None:
        tensors = dict(self.lora.state_dict())
        for name, weights in self.lora.named_parameters():
            tensors |= {f"{name}.{moment}": self.optimizer.state[weights][moment] for moment in _MOMENTS}
        state = {"of": self._fingerprint(), "progress": asdict(self.progress)}
        with checkpoints.writing(self.ticket.checkpoints, self.progress.step, state) as folder:
            save_file(tensors, folder / "state.safetensors")
        self._saved_s = time.monotonic()

    def save(self, measured: dict[str, Any]) -> None:
        progress, data = self.progress, self.data
        results = {
            "steps": progress.step,
            "stopped_early": progress.step < self.total_steps,
            "samples": progress.samples,
            "first_loss": statistics.mean(progress.first_losses),
            "last_loss": statistics.mean(progress.last_losses),
            "val_loss": progress.val_loss,
            **data.facts(),
            **measured,
        }
        files.save(self.ticket.out, self.ticket.name, self.lora, self.base, self.settings, results)
        data.save_template(self.ticket.out)
        self.seat.say(
            "Saved the adapter. Its loss went from {first_loss:.3f} to {last_loss:.3f}.".format(**results)
        )

    @property
    def _rung(self) -> int | None:
        return halving.rung_at(self.progress.step, self.total_steps) if self.ticket.contest else None

    def _introduce(self) -> None:
        data, device = self.data, self.base.device
        self.seat.say(data.in_words())
        if self.ticket.contest and not data.held_out_count:
            self.seat.say("With nothing held out, it can't be stopped early. Set adapter.validation.")
        where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
        count = sum(weights.numel() for weights in self.lora.parameters())
        self.seat.say(f"Training {count:,} parameters for {self.total_steps:,} steps on {where}")

    def _resume(self) -> None:
        found = checkpoints.latest(self.ticket.checkpoints)
        if found and found[1]["of"] != self._fingerprint():
            self.seat.say("Its checkpoint is of other data or settings, so it starts afresh.")
        elif found:
            self.progress = Progress(**found[1]["progress"])
            tensors = load_file(found[0] / "state.safetensors")
            self.lora.load_state_dict({name: tensors[name] for name in self.lora.state_dict()})
            state = {
                number: {"step": torch.tensor(float(self.progress.step))}
                | {moment: tensors[f"{name}.{moment}"] for moment in _MOMENTS}
                for number, (name, _) in enumerate(self.lora.named_parameters())
            }
            self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": state})
            self.seat.say(f"Resuming from the checkpoint of step {self.progress.step}")
        self.seat.report(*self.progress.points, {"step": self.progress.step, "total_steps": self.total_steps})

    def _fingerprint(self) -> str:
        """Settings at their defaults are left out, so that a new one doesn't outdate old checkpoints."""
        settings = self.settings.model_dump(
            mode="json", exclude={*FILE_SETTINGS, "schedule"}, exclude_defaults=True
        )
        parts = [settings, *self.data.hashes, self.base.revision]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def _report(self, keep: bool, **values: float) -> None:
        point = {"step": self.progress.step, "total_steps": self.total_steps, **values}
        self.seat.report(point)
        self.progress.points += [point] if keep else []

    def _check_finite(self, value: float, step: int) -> None:
        if not math.isfinite(value):
            raise TrainingError(
                f"Training diverged at step {step}: its loss is not finite. Lower adapter.lr."
            )

    def _may_speak(self) -> bool:
        due = time.monotonic() > self._said_s + PRINT_EVERY_S
        self._said_s = time.monotonic() if due else self._said_s
        return due

    def _while_tokenising(self, examples: int) -> None:
        if self.seat.stop.is_set():
            raise Stopped
        if self._may_speak():
            self.seat.say(f"Tokenising: {examples:,} examples so far")
