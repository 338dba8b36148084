"""The `adapter` section of a job."""

import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from gpufleet.datasets.examples import WANTED, shape_of
from gpufleet.datasets.fields import plain_key
from gpufleet.datasets.splits import parse_split
from gpufleet.errors import InvalidField
from gpufleet.fields import ANY_CASE, MAX_ID, Count, Line, Names, Seconds, Strict, Text

HUB_PREFIX = "hf://datasets/"
MAX_DATASETS = 32
# The settings that name files.
FILE_SETTINGS = ("dataset", "eval_dataset", "chat_template")
_FORMAT_ALIASES = {"jsonl": "json", "tsv": "csv", "txt": "text"}

Format = Annotated[
    Literal["auto", "json", "csv", "parquet", "text"],
    BeforeValidator(lambda name: _FORMAT_ALIASES.get(str(name), name)),
    ANY_CASE,
]


def _checked_split(split: str) -> str:
    parse_split(split)
    return split


Split = Annotated[Line, AfterValidator(_checked_split)]
Source = Annotated[Text, Field(min_length=1, max_length=4000)]


def is_hub_name(dataset: str) -> bool:
    """Tell whether `dataset` could be a Hub data set's `owner/name`, and is no file's name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", dataset)) and not re.search(
        r"\.(jsonl?|[ct]sv|parquet|txt|md|gz)$", dataset, re.IGNORECASE
    )


class AdapterSpec(Strict):
    # The base model
    base_model: Text = Field(
        min_length=1, max_length=500, description="A Hub name, or a folder on the hosts."
    )
    revision: Line | None = Field(None, description="A branch, tag or commit on the Hub.")
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], ANY_CASE] = "auto"
    quantize: Annotated[Literal["none", "4bit"], ANY_CASE] = "none"
    offload: Annotated[Literal["auto", "none", "ram", "disk"], ANY_CASE] = Field(
        "auto", description="Where frozen weights wait when they don't fit."
    )
    shard: bool | Annotated[Literal["auto"], ANY_CASE] = Field(
        "auto", description="Whether the base is split over the job's cards."
    )

    # The data
    dataset: Source | Annotated[list[Source], Field(min_length=1, max_length=MAX_DATASETS)] = Field(
        description=f"upload:<sha256>, a path on the hosts, dataset:NAME/PATH, or {HUB_PREFIX}OWNER/NAME; "
        "or a list of those."
    )
    split: Split | None = Field(None, description="Of a folder or a Hub data set, such as train[:1000].")
    eval_dataset: Source | None = Field(None, description="Validate on this, and hold nothing out.")
    eval_split: Split | None = Field(None, description="Of eval_dataset, or else of dataset.")
    chat_template: Source | None = Field(None, description="A Jinja file, in place of the model's own.")
    format: Format = "auto"
    columns: dict[Line, Line] = Field({}, max_length=10, description="The file's own name for each of ours.")
    validation: float | None = Field(
        None, ge=0, le=10**6, description="Examples to hold out: a share below 1, or a count. 0 for none."
    )
    max_length: Count = Field(512, ge=2, le=2**20)

    # The adapter
    rank: Count = Field(16, ge=1, le=4096)
    alpha: float | None = Field(None, gt=0, description="Twice the rank if left out.")
    dropout: float = Field(0, ge=0, lt=1)
    target_modules: Names = Field([], description="All linear layers but the output head if left out.")
    use_rslora: bool = Field(False, description="Scale by alpha over the root of the rank.")
    modules_to_save: Names = Field([], description="Modules that are trained whole, such as lm_head.")
    init_from: Annotated[Count, Field(ge=1, le=MAX_ID)] | None = Field(
        None, description="The id of a registered adapter to go on from."
    )

    # The training
    method: Annotated[Literal["sft", "dpo"], ANY_CASE] = "sft"
    beta: float = Field(0.1, gt=0, description="For dpo: how closely it keeps to the base.")
    steps: Count | None = Field(None, ge=1, le=10**9, description="Overrides epochs.")
    epochs: float = Field(3, gt=0, le=10**6)
    batch_size: Count = Field(4, ge=1, le=65536)
    gradient_accumulation: Count = Field(1, ge=1, le=4096, description="Batches in each step.")
    gradient_checkpointing: bool = False
    lr: float = Field(2e-4, gt=0)
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], ANY_CASE] = "constant"
    warmup_steps: Count = Field(0, ge=0, le=10**9)
    warmup_ratio: float = Field(
        0, ge=0, le=1, description="The share of the steps, in place of warmup_steps."
    )
    weight_decay: float = Field(0.01, ge=0)
    max_grad_norm: float = Field(1, gt=0)
    seed: Count = Field(0, ge=0, lt=2**31)
    eval_every: Count | None = Field(None, ge=1, le=10**9, description="In steps.")
    keep: Annotated[Literal["last", "best"], ANY_CASE] = Field(
        "last", description="best: by validation loss."
    )
    checkpoint_every: Seconds = 600

    # Beside other adapters
    share_base: bool = True
    schedule: Annotated[Literal["auto", "fused", "round_robin", "priority"], ANY_CASE] = "auto"

    @field_validator("columns")
    @classmethod
    def _make_a_shape(cls, columns: dict[str, str]) -> dict[str, str]:
        columns = {plain_key(ours): theirs for ours, theirs in columns.items()}
        if columns and shape_of(columns) is None:
            raise ValueError(f"must give your column for {WANTED}, such as {{question: q, answer: a}}")
        return columns

    @field_validator("dataset", mode="wrap")
    @classmethod
    def _one_or_several(cls, value: object, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(
                f"must name a data set in up to 4,000 characters, or be a list of 1 to {MAX_DATASETS} of them"
            ) from None

    @field_validator("chat_template", mode="before")
    @classmethod
    def _names_a_file(cls, value: object) -> object:
        if isinstance(value, str) and re.search(r"\{[{%]", value):
            raise ValueError("must name a file; save the template as template.jinja, and give that name")
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.validation and self.validation > 1 and not self.validation.is_integer():
            raise InvalidField(("validation", "must be a share below 1, or a whole number of examples"))
        if self.schedule == "priority" and self.validation == 0:
            raise InvalidField(("schedule", "priority goes by validation loss; leave validation on"))
        if self.keep == "best" and self.validation == 0:
            raise InvalidField(("keep", "best goes by validation loss; leave validation on"))
        if self.validation is not None and self.has_own_validation:
            raise InvalidField(("validation", "has no use beside eval_dataset or eval_split; remove it"))
        if self.warmup_steps and self.warmup_ratio:
            raise InvalidField(("warmup_ratio", "can't be used with warmup_steps; keep one of the two"))
        if self.quantize != "none" and (self.streams or self.shard is True):
            raise InvalidField(("quantize", "can't be used with offload or shard; keep one of them"))
        if self.shard is True and self.streams:
            raise InvalidField(("shard", f"can't be used with offload: {self.offload}; keep one of the two"))
        if self.shard is True and self.modules_to_save:
            raise InvalidField(("shard", "can't be used with modules_to_save; use offload in its place"))
        if self.method != "dpo" and self.beta != type(self).model_fields["beta"].default:
            raise InvalidField(("beta", "is for method: dpo; set that, or remove it"))
        return self

    @property
    def streams(self) -> bool:
        """Tell whether streaming is asked for by name."""
        return self.offload in ("ram", "disk")

    @property
    def datasets(self) -> list[str]:
        return [self.dataset] if isinstance(self.dataset, str) else self.dataset

    @property
    def has_own_validation(self) -> bool:
        return bool(self.eval_dataset or self.eval_split)

    @property
    def files(self) -> list[tuple[str, str]]:
        """List each data set and template that it names, with the setting that names it."""
        others = [(setting, getattr(self, setting)) for setting in FILE_SETTINGS[1:]]
        return [*(("dataset", one) for one in self.datasets), *(pair for pair in others if pair[1])]

    def changed_files(self, change: Callable[[str, str], str]) -> dict[str, Any]:
        """Return the settings that name files, with `change(setting, name)` in place of each name."""
        changed = [(setting, change(setting, named)) for setting, named in self.files]
        several = [named for setting, named in changed if setting == "dataset"]
        return dict(changed) | ({} if isinstance(self.dataset, str) else {"dataset": several})

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / (math.sqrt(self.rank) if self.use_rslora else self.rank)

    def total_steps(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * math.ceil(examples / self.samples_per_step))

    @property
    def base(self) -> tuple[object, ...]:
        """Return the settings that adapters must agree on to share a process."""
        model = (self.base_model, self.revision, self.precision, self.quantize)
        layout = () if (self.offload, self.shard) == ("auto", "auto") else (self.offload, self.shard)
        return (*model, self.gradient_checkpointing, self.schedule, *layout)
