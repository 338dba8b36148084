"""What a job asks for. The CLI, the REST API, the submit form and the trainer all read this one model."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from gpufleet import sweeps, units
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.ddp_spec import DdpSpec
from gpufleet.errors import InvalidField, InvalidInput
from gpufleet.fields import (
    ANY_CASE,
    MAX_ID,
    SIZE_SCHEMA,
    Count,
    Line,
    Names,
    Seconds,
    SizeMb,
    Slug,
    Strict,
    Text,
)
from gpufleet.sweeps import Grid, Point

UPLOAD_PREFIX = "upload:"
# Linux refuses a longer argument or environment entry.
MAX_ARGUMENT_BYTES = 128 * 1024 - 1

_NOT_YET = {
    "secrets": "set the variable in the worker's environment instead",
}
_SET_BY_THE_ADAPTER = (
    "entry",
    "params",
    "epochs",
    "steps",
    "batch_size",
    "seed",
    "max_grad_norm",
    "eval_every",
    "checkpoint_every",
    "push",
)
_ASSIGNED_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def upload_digest(reference: str | None) -> str | None:
    """The SHA-256 in `upload:<sha256>`, or None for anything else."""
    if reference and reference.startswith(UPLOAD_PREFIX):
        return reference.removeprefix(UPLOAD_PREFIX)
    return None


def _is_auto(value: object) -> bool:
    return str(value).strip().lower() == "auto"


Vram = Annotated[
    int | Literal["auto"],
    BeforeValidator(lambda value: "auto" if _is_auto(value) else units.parse_size(value)),
    PlainSerializer(lambda value: value if value == "auto" else units.exact_size(value)),
    SIZE_SCHEMA,
]


class Resources(Strict):
    nodes: Count = Field(1, ge=1, le=1024, description="More than 1: all start together or none does.")
    gpus: Count = Field(0, ge=0, le=1024, description="Per node; whole cards unless vram is given.")
    vram: Vram | None = Field(None, description="A share of each card, or auto to learn it.")
    cpus: Annotated[float, Field(gt=0, le=65536, strict=False)] = 1
    ram: SizeMb | None = None
    gpu_types: Names = []
    labels: dict[Line, Line] = Field({}, max_length=100)
    node: Slug | None = None

    @model_validator(mode="before")
    @classmethod
    def _vram_means_a_card(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("vram") is not None and data.get("gpus") is None:
            return {**data, "gpus": 1}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("vram", "gpu_types"):
            if getattr(self, key) and not self.gpus:
                raise InvalidField((key, "is set but the job asks for no card; set gpus to 1 or more"))
        if self.node and self.nodes > 1:
            raise InvalidField(("node", "pins the job to one node, but nodes is above 1; use labels"))
        return self


class JobSpec(Strict):
    name: Line = ""
    project: Slug = "default"
    kind: Annotated[Literal["command", "adapter", "ddp"], ANY_CASE] = "command"
    command: list[Text] | Text | None = Field(None, description="A list runs as it is; a string runs in sh.")
    code: Text | None = Field(None, description="upload:<sha256> of a tar archive; the working directory.")
    workdir: Text | None = Field(None, max_length=4000)
    env: dict[Text, Text] = Field({}, max_length=1000)
    resources: Resources | None = None
    priority: Count = Field(50, ge=0, le=100)
    preemptible: bool = False
    retries: Count = Field(0, ge=0, le=100)
    time_limit: Seconds | None = None
    silence_limit: Seconds | None = Field(None, description="Stop the job after this long without output.")
    grace: Seconds = Field(30, description="Between SIGTERM and SIGKILL.")
    ram_wait: Literal["requeue", "warn"] = "requeue"
    after: list[Annotated[Count, Field(ge=1, le=MAX_ID)]] = Field([], max_length=1000)
    wait_for_hardware: bool = False
    sweep: Grid | list[Point] | None = Field(None, description="A grid of values, or a list of settings.")
    early_stopping: bool = Field(False, description="Stop a sweep's losing adapters by successive halving.")
    adapter: AdapterSpec | None = None
    ddp: DdpSpec | None = None

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidInput.from_pydantic(error.errors()) from None

    @classmethod
    def advice_for(cls, key: str) -> str:
        if key in _NOT_YET:
            return f"this version has no {key}; {_NOT_YET[key]}"
        for section, model in (("resources", Resources), ("adapter", AdapterSpec), ("ddp", DdpSpec)):
            if key in model.model_fields:
                return f"it belongs under {section}"
        return super().advice_for(key)

    @model_validator(mode="before")
    @classmethod
    def _swept_keys_count_as_given(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("sweep") is not None:
            return sweeps.checked(data)
        return data

    def variants(self) -> list[tuple[Point, Self]]:
        """The jobs of a sweep, each with its own values."""
        found = []
        for point, job in sweeps.expand(self.to_json()):
            try:
                found.append((point, self.parse(job)))
            except InvalidInput as error:
                said = ((where, f"{what} (with {sweeps.label(point)})") for where, what in error.problems)
                raise InvalidInput(*said) from None
        return found

    @field_validator("grace", mode="before")
    @classmethod
    def _bare_grace_is_seconds(cls, value: object) -> object:
        return f"{value}s" if re.fullmatch(r"[0-9.]+", str(value)) else value

    @field_validator("time_limit", "silence_limit")
    @classmethod
    def _limit_is_positive(cls, seconds: float | None) -> float | None:
        if seconds is not None and seconds < 0.001:
            raise ValueError("must be above zero; leave it out for no limit")
        return seconds

    @field_validator("command", mode="wrap")
    @classmethod
    def _runnable(cls, value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            command = handler(value)
        except ValidationError:
            raise ValueError("must be a string or a list of strings, with no NUL in them") from None
        words = [command] if isinstance(command, str) else command
        if not words or not words[0].strip():
            raise ValueError("is empty; name a program to run")
        if any(len(word.encode()) > MAX_ARGUMENT_BYTES for word in words):
            raise ValueError("has an argument over 128 KiB; put the text in a file under code")
        return command

    @field_validator("env")
    @classmethod
    def _settable(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise ValueError(f"{name!r:.60} is no variable name; use letters, digits and underscores")
            if len(f"{name}={value}".encode()) > MAX_ARGUMENT_BYTES:
                raise InvalidField((name[:60], "is over 128 KiB; put the text in a file under code"))
        return env

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind != "adapter" and self.adapter:
            raise InvalidField(("kind", "must be adapter for a job with adapter settings"))
        if self.kind != "command" and self.command is not None:
            raise InvalidField(("command", f"can't be used with kind {self.kind}; remove it"))
        {"command": self._check_command, "adapter": self._check_adapter, "ddp": self._check_ddp}[self.kind]()
        if self.min_nodes and self.min_nodes > (self.resources or Resources()).nodes:
            raise InvalidField(("ddp.min_nodes", "is above resources.nodes; lower it, or ask for more nodes"))
        if self.early_stopping and not (self.sweep and self.adapter and self.adapter.validation != 0):
            raise InvalidField(
                ("early_stopping", "needs a sweep of adapters with a validation split; remove it")
            )
        if self.code is not None and self.workdir is not None:
            raise InvalidField(("workdir", "can't be used with code; keep one of the two"))
        if self.workdir is not None and not self.workdir.startswith("/"):
            raise InvalidField(
                ("workdir", "must be an absolute path on the hosts; use code to send a folder")
            )
        return self

    def _check_command(self) -> None:
        if self.ddp and self.ddp.model_fields_set - {"min_nodes"}:
            raise InvalidField(
                ("kind", "must be ddp for a job with ddp settings; a command takes only min_nodes")
            )
        if self.command is None:
            raise InvalidField(("command", "is required; say what to run, such as [python, train.py]"))

    def _check_adapter(self) -> None:
        if self.adapter is None:
            raise InvalidField(("adapter", "is required for kind adapter; give base_model and dataset"))
        if self.ddp and not self.trains_in_parallel:
            raise InvalidField(
                ("ddp", "needs several cards or nodes; raise resources.gpus or resources.nodes")
            )
        for key in _SET_BY_THE_ADAPTER:
            if self.ddp and key in self.ddp.model_fields_set:
                raise InvalidField((f"ddp.{key}", "comes from the adapter's own settings; remove it"))
        if self.trains_in_parallel and self.early_stopping:
            raise InvalidField(("early_stopping", "works for adapters on one card each; remove it"))
        if self.trains_in_parallel and self.adapter.gradient_accumulation > 1:
            advice = "on several cards, the step is batch_size for each of them; remove it"
            raise InvalidField(("adapter.gradient_accumulation", advice))

    def _check_ddp(self) -> None:
        if self.ddp is None or self.ddp.entry is None:
            raise InvalidField(
                ("ddp.entry", "is required for kind ddp; name a function, such as model.py:build")
            )
        file = self.ddp.entry.rpartition(":")[0]
        if file.endswith(".py") and not (file.startswith("/") or self.code or self.workdir):
            raise InvalidField(("code", f"is needed to bring {file:.60} to the nodes; give it, or workdir"))

    @property
    def min_nodes(self) -> int | None:
        """Set if the job carries on without some of its nodes."""
        return self.ddp.min_nodes if self.ddp else None

    def to_json(self) -> dict[str, Any]:
        """Only what was set, in a form that `parse` reads back."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    @property
    def trains_in_parallel(self) -> bool:
        resources = self.resources or Resources()
        return self.kind == "adapter" and max(resources.gpus, resources.nodes) > 1

    @property
    def command_line(self) -> str:
        if self.adapter:
            return f"LoRA fine-tune of {self.adapter.base_model}"
        if self.ddp and self.ddp.entry:
            return f"{self.ddp.entry}, by {self.ddp.policy} over the {self.ddp.backend} backend"
        return shlex.join(self.command) if isinstance(self.command, list) else self.command or ""

    @property
    def ignored_variables(self) -> list[str]:
        """Names in `env` that the fleet sets itself, so that a job stays on its own cards."""
        return [name for name in self.env if name in _ASSIGNED_VARIABLES or name.startswith("GPUFLEET_")]
