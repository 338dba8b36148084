"""What a job asks for. The CLI, the REST API, the submit form and the trainer all read this one model."""

import re
import shlex
from datetime import datetime, timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from gpufleet import kind_rules, output_patterns, spec_checks, sweeps
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.ddp_spec import DdpSpec
from gpufleet.diagnostics_spec import LinkTestSpec, SelftestSpec
from gpufleet.environment_spec import EnvironmentSpec
from gpufleet.errors import InvalidField, InvalidInput
from gpufleet.fields import (
    ANY_CASE,
    AS_LIST,
    Count,
    DatasetName,
    Ids,
    Line,
    Names,
    Seconds,
    SecretName,
    Slug,
    Strict,
    Text,
    is_assigned,
    is_deeper,
)
from gpufleet.resources_spec import Resources
from gpufleet.service_spec import ModelServerSpec, ServiceSpec, TensorboardSpec
from gpufleet.slurm_spec import SlurmSpec
from gpufleet.sweeps import Grid, Point

UPLOAD_PREFIX = "upload:"
# Linux refuses a longer argument or environment entry.
MAX_ARGUMENT_BYTES = 128 * 1024 - 1
MAX_DEPTH = 32

DATASET_PREFIX = "dataset:"
HOLD_S = 4 * 3600


def upload_digest(reference: str | None) -> str | None:
    """Return the SHA-256 in `upload:<sha256>`, or None for anything else."""
    if reference and reference.startswith(UPLOAD_PREFIX):
        return reference.removeprefix(UPLOAD_PREFIX)
    return None


def named_dataset(source: str) -> tuple[str, str] | None:
    """Split `dataset:NAME/PATH` into the name and the path within it. None for anything else."""
    if not source.startswith(DATASET_PREFIX):
        return None
    name, _, within = source.removeprefix(DATASET_PREFIX).partition("/")
    return name.lower(), within.lstrip("/")


def dataset_variable(name: str) -> str:
    return "GPUFLEET_DATA_" + re.sub("[.-]", "_", name).upper()


def _file_name(name: object) -> object:
    """Make any file's name fit on a line. Its end is kept, as that tells the format."""
    if not isinstance(name, str):
        return name
    return "".join(char if char.isprintable() else "?" for char in name)[-200:]


def _as_script(value: object) -> object:
    is_lines = isinstance(value, list) and all(isinstance(line, str) for line in value)
    return "\n".join(value) if isinstance(value, list) and is_lines else value


Happenings = Annotated[
    list[Annotated[Literal["started", "succeeded", "failed", "cancelled"], ANY_CASE]],
    AS_LIST,
    Field(max_length=4),
]


class Git(Strict):
    commit: Text = Field(pattern="^[0-9a-f]{7,64}$")
    branch: Line = ""
    dirty: bool | None = Field(None, description="Whether the folder differed from the commit, if known.")


class Goal(Strict):
    metric: Line = Field(min_length=1)
    direction: Annotated[Literal["max", "min"], ANY_CASE]

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, data: Any) -> Any:
        if isinstance(data, str):
            metric, _, direction = data.rpartition("=")
            if not metric:
                raise ValueError("needs a metric and a direction, such as top1=max")
            return {"metric": metric, "direction": direction}
        return data


class JobSpec(Strict):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"command": "nvidia-smi", "resources": {"gpus": 1}}]}
    )

    name: Line = ""
    project: Slug = "default"
    kind: Annotated[
        Literal[
            "command",
            "adapter",
            "ddp",
            "hold",
            "shell",
            "service",
            "notebook",
            "tensorboard",
            "model_server",
            "selftest",
            "link_test",
        ],
        ANY_CASE,
    ] = "command"
    command: list[Text] | Text | None = Field(
        None, description="A list runs as it is; a string runs in bash."
    )
    code: Text | None = Field(None, description="upload:<sha256> of a tar archive; the working directory.")
    workdir: Text | None = Field(None, max_length=4000)
    outputs: Annotated[list[Annotated[Line, AfterValidator(output_patterns.check)]], AS_LIST] | None = Field(
        None, max_length=100, description="Keep only these of the files that it writes in its own folder."
    )
    resume_workdir: bool = Field(False, description="Those files come back in its next attempt.")
    env: dict[Text, Text] = Field({}, max_length=1000)
    git: Git | None = Field(None, description="Where `code` came from. The CLI fills it in.")
    environment: EnvironmentSpec | None = None
    setup: Annotated[Text, BeforeValidator(_as_script), Field(max_length=32_000)] | None = Field(
        None, description="Shell lines that run before each attempt, in the set-up stage."
    )
    secrets: Annotated[list[SecretName], AS_LIST] = Field([], max_length=100)
    datasets: Annotated[list[DatasetName], AS_LIST] = Field([], max_length=100)
    resources: Resources | None = None
    priority: Count = Field(50, ge=0, le=100)
    preemptible: bool = False
    retries: Count = Field(0, ge=0, le=100)
    time_limit: Seconds | None = None
    silence_limit: Seconds | None = Field(None, description="Stop the job after this long without output.")
    idle_limit: Seconds | None = Field(None, description="End a shell or service that is unused this long.")
    grace: Seconds = Field(30, description="Between SIGTERM and SIGKILL.")
    ram_wait: Literal["requeue", "warn"] = "requeue"
    after: Ids = Field([], description="Jobs that must have succeeded.")
    after_any: Ids = Field([], description="Jobs that must have ended, in any way.")
    start_at: datetime | None = Field(None, description="It starts no earlier. With a zone.")
    wait_for_hardware: bool = False
    notify: Names | None = Field(None, description="Destinations. By default, those of your account.")
    notify_on: Happenings | None = None
    sweep: Grid | list[Point] | None = Field(None, description="A grid of values, or a list of settings.")
    max_parallel: Count | None = Field(
        None, ge=1, le=10**6, description="How many of a sweep's jobs run at once."
    )
    goal: Goal | None = Field(None, description="The metric that ranks a sweep, and which way is better.")
    early_stopping: bool = Field(False, description="Stop a sweep's losing adapters by successive halving.")
    adapter: AdapterSpec | None = None
    file_names: dict[Text, Annotated[Line, BeforeValidator(_file_name)]] = Field(
        {}, description="By ref, each uploaded file's own name, which tells its format. The CLI fills it in."
    )
    ddp: DdpSpec | None = None
    service: ServiceSpec | None = None
    tensorboard: TensorboardSpec | None = None
    model_server: ModelServerSpec | None = None
    selftest: SelftestSpec | None = None
    link_test: LinkTestSpec | None = None
    slurm: SlurmSpec | None = Field(None, description="The command is a batch script. `sbatch` fills it in.")

    @classmethod
    def parse(cls, data: object) -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise InvalidInput.from_pydantic(error.errors()) from None

    @classmethod
    def advice_for(cls, key: str) -> str:
        sections: dict[str, type[Strict]] = {
            "resources": Resources,
            "adapter": AdapterSpec,
            "ddp": DdpSpec,
            "environment": EnvironmentSpec,
            "service": ServiceSpec,
        }
        for section, model in sections.items():
            if key in model.model_fields:
                return f"it belongs under {section}"
        return super().advice_for(key)

    @model_validator(mode="before")
    @classmethod
    def _swept_keys_count_as_given(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("sweep") is not None:
            return sweeps.checked(data)
        return data

    @model_validator(mode="before")
    @classmethod
    def _has_its_kinds_defaults(cls, data: Any) -> Any:
        return kind_rules.with_defaults(data) if isinstance(data, dict) else data

    @model_validator(mode="before")
    @classmethod
    def _a_hold_has_a_card_and_an_end(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and str(data.get("kind")).strip().lower() == "hold"):
            return data
        resources = data.get("resources") or {}
        if isinstance(resources, dict) and resources.get("gpus") is None:
            resources = {**resources, "gpus": 1}
        limit = f"{HOLD_S}s" if data.get("time_limit") in (None, "") else data["time_limit"]
        return {**data, "resources": resources, "time_limit": limit}

    @model_validator(mode="before")
    @classmethod
    def _names_only_its_own_uploads(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and isinstance(names := data.get("file_names"), dict)):
            return data
        if stray := [key for key in names if not upload_digest(str(key))]:
            advice = "give the ref that POST /api/v1/uploads returns"
            raise InvalidField(("file_names", f"{stray[0]!r:.60} is no upload; {advice}"))
        used = f"{data.get('adapter')} {data.get('sweep')}"
        return {**data, "file_names": {ref: name for ref, name in names.items() if ref in used} or None}

    @model_validator(mode="before")
    @classmethod
    def _is_shallow(cls, data: Any) -> Any:
        """Refuse deep nesting. Being the last of its kind here, this runs before the others."""
        for key, value in data.items() if isinstance(data, dict) else ():
            if is_deeper(value, MAX_DEPTH):
                raise InvalidField(
                    (f"{key!a:.60}".strip("'"), f"is nested over {MAX_DEPTH} deep; flatten it")
                )
        return data

    def variants(self) -> list[tuple[Point, Self]]:
        """List the jobs of a sweep, each with its own values."""
        found = []
        for point, job in sweeps.expand(self.to_json()):
            try:
                found.append((point, one := self.parse(job)))
                if (
                    self.early_stopping
                    and one.adapter
                    and (one.trains_in_parallel or one.adapter.validation == 0)
                ):
                    raise InvalidInput(("early_stopping", "needs one card and a validation split; remove it"))
            except InvalidInput as error:
                said = ((where, f"{what} (with {sweeps.label(point)})") for where, what in error.problems)
                raise InvalidInput(*said) from None
        return found

    @field_validator("grace", mode="before")
    @classmethod
    def _bare_grace_is_seconds(cls, value: object) -> object:
        return f"{value}s" if re.fullmatch(r"[0-9.]+", str(value)) else value

    @field_validator("time_limit", "silence_limit", "idle_limit")
    @classmethod
    def _limit_is_positive(cls, seconds: float | None) -> float | None:
        if seconds is not None and seconds < 0.001:
            raise ValueError("must be above zero; leave it out for no limit")
        return seconds

    @field_validator("start_at")
    @classmethod
    def _has_a_zone(cls, moment: datetime | None) -> datetime | None:
        if moment and (moment.tzinfo is None or not 2000 <= moment.year < 3000):
            raise ValueError("must be a time with its zone, such as 2030-01-31T18:00+01:00")
        return moment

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
        spec_checks.check(self)
        return self

    @property
    def booked_until(self) -> datetime | None:
        """Return the end of a booking, which is a hold with `start_at`; None for any other job."""
        if self.kind != "hold" or self.start_at is None:
            return None
        return self.start_at + timedelta(seconds=self.time_limit or 0)

    @property
    def min_nodes(self) -> int | None:
        """Return the fewest nodes that the job carries on with, or None if it needs them all."""
        return self.ddp.min_nodes if self.ddp else None

    @property
    def needs_setup(self) -> bool:
        return bool(self.setup or (self.environment and self.environment.needs_setup))

    @property
    def image(self) -> str | None:
        return self.environment.image if self.environment else None

    @property
    def parents(self) -> list[int]:
        return sorted({*self.after, *self.after_any})

    def to_json(self) -> dict[str, Any]:
        """Return only what was set, in a form that `parse` reads back."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    @property
    def trains_in_parallel(self) -> bool:
        return self.kind == "adapter" and self.batch_cards > 1

    @property
    def batch_cards(self) -> int:
        """Count the ranks that the job asks for. Each adds `batch_size` rows to an adapter's batch."""
        resources = self.resources or Resources()
        return max(1, resources.gpus) * resources.nodes

    @property
    def command_line(self) -> str:
        if self.adapter:
            return f"LoRA fine-tune of {self.adapter.base_model}"
        if self.ddp and self.ddp.entry and self.ddp.policy == "auto":
            return f"{self.ddp.entry}, by the policy that it finds best"
        if self.ddp and self.ddp.entry:
            return f"{self.ddp.entry}, by {self.ddp.policy} over the {self.ddp.backend} backend"
        return shlex.join(self.command) if isinstance(self.command, list) else self.command or ""

    @property
    def ignored_variables(self) -> list[str]:
        return [name for name in self.env if is_assigned(name)]

    @property
    def adapter_files(self) -> list[tuple[str, str]]:
        return self.adapter.files if self.adapter else []

    @property
    def uploads(self) -> dict[str, str]:
        """Map the SHA-256 of each upload that it names to the field that names it."""
        named = [("code", self.code), *((f"adapter.{key}", source) for key, source in self.adapter_files)]
        return {digest: field for field, source in named if (digest := upload_digest(source))}

    @property
    def all_datasets(self) -> list[str]:
        named = filter(None, (named_dataset(source) for _, source in self.adapter_files))
        return sorted({*self.datasets, *(name for name, _ in named)})
