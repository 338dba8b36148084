"""The `adapter` section of a job."""

import math
import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gpufleet.datasets.examples import WANTED, shape_of
from gpufleet.errors import InvalidField
from gpufleet.fields import ANY_CASE, MAX_ID, Count, Line, Names, Seconds, Strict, Text

HUB_PREFIX = "hf://datasets/"
_FORMAT_ALIASES = {"jsonl": "json", "tsv": "csv", "txt": "text"}

Format = Annotated[
    Literal["auto", "json", "csv", "parquet", "text"],
    BeforeValidator(lambda name: _FORMAT_ALIASES.get(str(name), name)),
    ANY_CASE,
]


def is_hub_name(dataset: str) -> bool:
    """Whether it could be a data set's `owner/name`, and is no file's name."""
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", dataset)) and not re.search(
        r"\.(jsonl?|[ct]sv|parquet|txt|md|gz)$", dataset, re.IGNORECASE
    )


class AdapterSpec(Strict):
    # The base model
    base_model: Text = Field(
        min_length=1, max_length=500, description="A Hub name, or a folder on the hosts."
    )
    revision: Line | None = Field(None, description="A branch, tag or commit on the Hub.")
    precision: Annotated[Literal["auto", "bf16", "fp32"], ANY_CASE] = "auto"
    quantize: Annotated[Literal["none", "4bit"], ANY_CASE] = "none"

    # The data
    dataset: Text = Field(
        min_length=1,
        max_length=4000,
        description=f"upload:<sha256>, a path on the hosts, dataset:NAME/PATH, or {HUB_PREFIX}OWNER/NAME.",
    )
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
    init_from: Annotated[Count, Field(ge=1, le=MAX_ID)] | None = Field(
        None, description="The id of a registered adapter to go on from."
    )

    # The training
    steps: Count | None = Field(None, ge=1, le=10**9, description="Overrides epochs.")
    epochs: float = Field(3, gt=0, le=10**6)
    batch_size: Count = Field(4, ge=1, le=65536)
    gradient_accumulation: Count = Field(1, ge=1, le=4096, description="Batches in each step.")
    gradient_checkpointing: bool = False
    lr: float = Field(2e-4, gt=0)
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], ANY_CASE] = "constant"
    warmup_steps: Count = Field(0, ge=0, le=10**9)
    weight_decay: float = Field(0.01, ge=0)
    max_grad_norm: float = Field(1, gt=0)
    seed: Count = Field(0, ge=0, lt=2**31)
    eval_every: Count | None = Field(None, ge=1, le=10**9, description="In steps.")
    checkpoint_every: Seconds = 600

    # Beside other adapters
    share_base: bool = True
    schedule: Annotated[Literal["auto", "fused", "round_robin", "priority"], ANY_CASE] = "auto"

    @field_validator("columns")
    @classmethod
    def _make_a_shape(cls, columns: dict[str, str]) -> dict[str, str]:
        if columns and shape_of(columns) is None:
            raise ValueError(f"must give your column for {WANTED}, such as {{question: q, answer: a}}")
        return columns

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.validation and self.validation > 1 and not self.validation.is_integer():
            raise InvalidField(("validation", "must be a share below 1, or a whole number of examples"))
        if self.schedule == "priority" and self.validation == 0:
            raise InvalidField(("schedule", "priority goes by validation loss; leave validation on"))
        return self

    @property
    def samples_per_step(self) -> int:
        return self.batch_size * self.gradient_accumulation

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank

    def total_steps(self, examples: int) -> int:
        return self.steps or math.ceil(self.epochs * math.ceil(examples / self.samples_per_step))

    @property
    def base(self) -> tuple[object, ...]:
        """Adapters can share a process only if they agree on all of this."""
        model = (self.base_model, self.revision, self.precision, self.quantize)
        return (*model, self.gradient_checkpointing, self.schedule)
