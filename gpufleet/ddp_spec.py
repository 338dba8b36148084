"""The `ddp:` section of a job: how data-parallel ranks share the work and combine it."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from gpufleet.errors import InvalidField
from gpufleet.fields import Count, Seconds, Strict, Text

Fraction = Annotated[float, Field(gt=0, le=1)]
Positive = Annotated[Count, Field(ge=1, le=10**9)]

# No leading zeros: 007 is more likely a name than a number.
_INTEGER = r"[-+]?(0|[1-9][0-9]{0,17})"
_DECIMAL = r"[-+]?((0|[1-9][0-9]*)\.[0-9]*|\.[0-9]+|(0|[1-9][0-9]*)(?=[eE]))([eE][-+]?[0-9]+)?"
_MAX_PARAMS_DEPTH = 20


def _typed(value: object, depth: int = 0) -> object:
    """Guess the types of a user's own settings, which job files leave as text."""
    if depth > _MAX_PARAMS_DEPTH:
        raise ValueError("is nested too deeply; put such data in a file under code")
    if isinstance(value, dict):
        return {_text(str(key)): _typed(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_typed(item, depth + 1) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if not isinstance(value, str):
        raise ValueError(f"holds {value!r:.40}; use text, finite numbers, booleans, lists and mappings")
    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    if re.fullmatch(_INTEGER, value):
        return int(value)
    return float(value) if re.fullmatch(_DECIMAL, value) and math.isfinite(float(value)) else _text(value)


def _text(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("holds a NUL or a broken Unicode character; remove it")
    return text


class DdpSpec(Strict):
    entry: Text | None = Field(None, max_length=500, description="file.py:function or module:function.")
    params: dict[str, Any] = Field({}, max_length=1000, description="Passed to the entry function.")
    policy: Literal["sync", "cadence", "async", "auto"] = "sync"
    backend: Literal["collective", "server"] = "collective"
    push: Literal["gradients"] | None = Field(None, description="The server applies gradients by plain SGD.")
    compression: Literal["none", "bf16", "topk"] = "none"
    topk_ratio: Fraction = Field(0.01, description="The share of the values that topk sends.")

    epochs: float = Field(3, gt=0, le=10**6)
    steps: Positive | None = Field(None, description="In global batches. Overrides epochs.")
    batch_size: Count = Field(32, ge=1, le=2**20, description="Per rank.")
    max_batch_size: Positive | None = Field(None, description="Per forward pass; twice batch_size if unset.")
    seed: Count = Field(0, ge=0, lt=2**32)
    max_grad_norm: float | None = Field(None, gt=0)
    eval_every: Positive | None = Field(None, description="Steps between evaluations, besides each epoch's.")
    checkpoint_every: Seconds = 300

    balance: bool = Field(True, description="Share the work by measured speed.")
    anchor: Positive = Field(10, description="The slowest rank's steps between averages, at the start.")
    max_anchor: Positive = 1000
    gamma: float = Field(1, ge=0, le=8, description="A rank weighs its steps to this power.")
    max_batch_diff: Positive | None = Field(None, description="Pause a rank this many steps ahead.")
    max_overshoot: Count | None = Field(None, ge=0, le=10**9, description="Steps while an average travels.")
    easgd_alpha: Fraction = 0.5
    max_staleness: Count = Field(64, ge=0, le=10**9, description="The most updates that a push may lag.")
    outer_optimizer: Literal["none", "slowmo", "diloco"] = "none"
    outer_lr: float = Field(0.7, gt=0)
    outer_momentum: float = Field(0.9, ge=0, lt=1)

    augment: Count = Field(1, ge=1, le=1000, description="How often an epoch draws each sample.")
    sample_cache: bool | None = Field(None, description="Keep samples in RAM. If unset: unless random.")
    ram_max_usage: Fraction = 0.5
    vram_pool: bool | None = Field(None, description="Keep samples in spare VRAM. If unset: where safe.")
    vram_max_usage: Fraction = 0.9
    disk_stage_gb: float = Field(0, ge=0, le=10**6)

    min_nodes: Count | None = Field(None, ge=1, le=1024, description="Carry on while this many are left.")
    liveness: Seconds = Field(30, description="A peer that is silent for this long is lost.")
    stall_timeout: Seconds | None = Field(None, description="Without progress, a rank is hung. Or liveness.")
    join_timeout: Seconds = 600

    @property
    def stall_limit_s(self) -> float:
        return self.stall_timeout or self.liveness

    def leaves_open(self, field: str) -> bool:
        """Tell whether `policy: auto` may choose this setting, which it may unless the user gave it."""
        return self.policy == "auto" and field not in self.model_fields_set

    @field_validator("entry")
    @classmethod
    def _names_a_function(cls, entry: str) -> str:
        where, _, function = entry.strip().rpartition(":")
        is_module = all(part.isidentifier() for part in where.split("."))
        if not function.isidentifier() or not (is_module or where.endswith(".py")):
            raise ValueError(f"{entry!r:.60} names no function; write it as model.py:build")
        return entry.strip()

    @field_validator("params", mode="before")
    @classmethod
    def _typed_params(cls, params: object) -> object:
        return _typed(params)

    @field_validator("liveness", "stall_timeout", "join_timeout")
    @classmethod
    def _long_enough(cls, seconds: float | None) -> float | None:
        if seconds is not None and seconds < 1:
            raise ValueError("is so short that healthy nodes would miss it; give 1s or more")
        return seconds

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if problems := self._conflicts() or self._without_effect():
            raise InvalidField(*problems)
        return self

    def _conflicts(self) -> list[tuple[str, str]]:
        rules = [
            (
                self.policy == "auto" and self.push,
                "push",
                "policy auto never pushes gradients; use sync or async, or remove push",
            ),
            (
                self.policy == "auto" and not self.balance,
                "balance",
                "policy auto shares the work by speed; name a policy, or remove balance",
            ),
            (
                self.policy == "async" and self.backend != "server",
                "backend",
                "policy async needs a server to average while the ranks train on; set backend to server",
            ),
            (
                self.push and self.backend != "server" and self.policy != "auto",
                "push",
                "only the parameter server takes gradients; set backend to server, or remove push",
            ),
            (
                self.push and self.policy == "cadence",
                "push",
                "policy cadence averages parameters, not gradients; use sync or async, or remove push",
            ),
            (
                self._changed("anchor") and self.anchor > self.max_anchor,
                "anchor",
                f"is above max_anchor ({self.max_anchor}); lower it, or raise max_anchor",
            ),
            (
                self.max_batch_size and self.max_batch_size < self.batch_size,
                "max_batch_size",
                f"is below batch_size ({self.batch_size}); raise it, or lower batch_size",
            ),
        ]
        return [(field, problem) for broken, field, problem in rules if broken]

    def _without_effect(self) -> list[tuple[str, str]]:
        """List the settings that would be silently ignored, each with what it needs."""
        windows, is_async = self.policy in ("cadence", "async"), self.policy == "async"
        is_auto = self.policy == "auto"
        needs = [
            (("anchor", "max_anchor"), windows or is_auto, "policy cadence or async"),
            (("max_batch_diff",), windows, "policy cadence or async"),
            (("gamma", "outer_optimizer"), windows and not self.push, "policy cadence or async, and no push"),
            (("max_overshoot", "easgd_alpha"), is_async and not self.push, "policy async, and no push"),
            (("max_staleness",), is_async and self.push, "policy async and push gradients"),
            (("max_batch_size",), not windows, "policy sync"),
            (("outer_lr", "outer_momentum"), self.outer_optimizer != "none", "an outer_optimizer"),
            (
                ("topk_ratio",),
                self.compression == "topk" or self.leaves_open("compression"),
                "compression topk",
            ),
        ]
        return [
            (field, f"has an effect only with {what}; set that, or remove {field}")
            for fields, met, what in needs
            for field in fields
            if not met and self._changed(field)
        ]

    def _changed(self, field: str) -> bool:
        return bool(getattr(self, field) != type(self).model_fields[field].default)
