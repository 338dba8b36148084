"""One rank's model and optimizer. Only trainable parameters and buffers are ever copied out of it."""

import hashlib
import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ..errors import TrainingError
from .job import Job

# The schedule follows the whole group's progress, so it also moves on a rank that has not stepped yet.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")


class Replica:
    def __init__(self, job: Job, device: torch.device, max_grad_norm: float | None) -> None:
        self.model, self.device, self._max_grad_norm = job.model, device, max_grad_norm
        # A quantized base is loaded in place, and refuses to be moved.
        if any(tensor.device != device for tensor in chain(self.model.parameters(), self.model.buffers())):
            self.model.to(device)
        named = {name: tensor for name, tensor in self.model.named_parameters() if tensor.requires_grad}
        _check_trainable(self.model, named)
        self._names, self.parameters = list(named), list(named.values())
        self.sizes = [parameter.numel() for parameter in self.parameters]
        self.length = sum(self.sizes)
        saved = self.model.state_dict(keep_vars=True).keys()
        self._buffer_names = [name for name, _ in self.model.named_buffers() if name in saved]
        self._agreed_buffers = self.copy_buffers()
        self.optimizer = job.make_optimizer(self.parameters)
        self.scheduler: LRScheduler | None = None
        self._scheduled_step = 0
        self._job = job
        self.own_steps = 0
        """The optimizer's steps on this rank's gradients alone, since it was last given a peer's state."""
        # Tells ranks that began with the same values.
        self.origin: str | None = self._digest()

    @property
    def lr(self) -> float:
        return float(self.optimizer.param_groups[0]["lr"])

    @property
    def buffers(self) -> list[Tensor]:
        """Return the buffers, looked up afresh because a module may replace one instead of writing to it."""
        return [self.model.get_buffer(name) for name in self._buffer_names]

    @torch.no_grad()
    def vector(self) -> Tensor:
        return torch.cat([parameter.flatten().float() for parameter in self.parameters])

    @torch.no_grad()
    def assign(self, vector: Tensor) -> None:
        for parameter, values in zip(self.parameters, vector.to(self.device).split(self.sizes), strict=True):
            parameter.copy_(values.view(parameter.shape))

    def clip(self) -> None:
        if self._max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.parameters, self._max_grad_norm)

    def descend(self) -> None:
        self.clip()
        self.optimizer.step()
        self.drop_gradients()

    def drop_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def plan_schedule(self, total_steps: int) -> None:
        """Make the scheduler, after any resume: a checkpoint brings its own number of steps."""
        self.scheduler = self.scheduler or self._job.make_scheduler(self.optimizer, total_steps)

    def schedule(self, step: float) -> None:
        if self.scheduler and not isinstance(self.scheduler, ReduceLROnPlateau):
            while self._scheduled_step < int(step):
                self.scheduler.step()
                self._scheduled_step += 1

    def after_evaluation(self, loss: float | None) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau) and loss is not None:
            self.scheduler.step(loss)

    def copy_buffers(self) -> list[Tensor]:
        return [buffer.detach().clone() for buffer in self.buffers]

    def changed_buffers(self) -> list[int]:
        """List the float buffers that training has changed. Constant ones, such as masks, are never sent."""
        pairs = enumerate(zip(self.buffers, self._agreed_buffers, strict=True))
        return [i for i, (now, then) in pairs if now.is_floating_point() and not torch.equal(now, then)]

    @torch.no_grad()
    def agree_on_buffers(self, indices: Sequence[int], values: Sequence[Tensor]) -> None:
        buffers = self.buffers
        for index, value in zip(indices, values, strict=True):
            buffers[index].copy_(value.view(buffers[index].shape))
            self._agreed_buffers[index].copy_(buffers[index])

    def layout(self) -> str:
        """Hash the tensors' names and shapes, which must match on ranks that train together."""
        tensors = zip(self._names + self._buffer_names, self.parameters + self.buffers, strict=True)
        return hashlib.sha256(repr([(name, *tensor.shape) for name, tensor in tensors]).encode()).hexdigest()

    def _digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self.parameters + self.buffers:
            digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.parameters)

    def state(self) -> dict[str, Any]:
        return {"parameters": self.parameters, "buffers": self.buffers, **self.optimizer_state()}

    def optimizer_state(self) -> dict[str, Any]:
        return {
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler.state_dict() if self.scheduler else None,
            "scheduled_step": self._scheduled_step,
            "own_steps": self.own_steps,
        }

    @torch.no_grad()
    def load(self, state: dict[str, Any]) -> None:
        for parameter, values in zip(self.parameters, state["parameters"], strict=True):
            parameter.copy_(values)
        self.agree_on_buffers(range(len(self._buffer_names)), state["buffers"])
        self.load_optimizer(state)

    def load_optimizer(self, state: dict[str, Any]) -> None:
        self.own_steps = state.get("own_steps", 0)
        self.optimizer.load_state_dict(state["optimizer"])
        if self.scheduler and state["scheduler"]:
            self.scheduler.load_state_dict(state["scheduler"])
        self._scheduled_step = state["scheduled_step"]


def _check_trainable(model: torch.nn.Module, trainable: dict[str, torch.nn.Parameter]) -> None:
    if not trainable:
        names = [name for name, _ in model.named_parameters()]
        listed = ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
        raise TrainingError(
            f"The model has no trainable parameters. Set requires_grad on some of these: {listed or 'none'}."
        )
    for name, parameter in trainable.items():
        if torch.nn.parameter.is_lazy(parameter):
            raise TrainingError(f"{name} has no shape yet. Run one batch through the model as you build it.")
        if parameter.is_complex():
            raise TrainingError(f"{name} is complex. Keep it as real pairs, with torch.view_as_real.")
