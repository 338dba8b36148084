"""What a worker and the adapter trainer tell each other."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from gpufleet.adapter_spec import AdapterSpec

# The CUDA context and its kernels; on the CPU, the libraries that a trainer loads.
RUNTIME_MB = {"cuda": 900, "cpu": 500}
# What sizing adds to an estimate, for the allocator's rounding and fragments.
MARGIN = 1.1

Size = Annotated[float, Field(ge=0, le=2**30, allow_inf_nan=False)]

# Fields whose key in ticket.json is not their name. A job's environment may hold an older trainer.
_KEYS = {"early_stopping_group": "contest", "peer_losses": "rivals"}


class TrainerConfig(BaseModel):
    """One adapter job, with where its files are on this host."""

    model_config = ConfigDict(
        alias_generator=lambda name: _KEYS.get(name, name), validate_by_name=True, serialize_by_alias=True
    )

    job: str
    name: str
    settings: AdapterSpec
    folder: Path = Field(description="What a relative data set path starts from.")
    out: Path
    checkpoints: Path
    metrics: Path | None = None
    start_from: Path | None = None
    batch_cards: int = Field(1, description="Of a sharded job: the cards that each get `batch_size` rows.")
    vram_mb: int | None = Field(None, description="Its share of each card, if it has no whole ones.")
    ram_mb: int | None = Field(None, description="Its RAM on this host, if that is limited.")
    early_stopping_group: str | None = Field(None, description="The sweep, if its losers are stopped early.")
    file_names: dict[str, str] = Field({}, description="By path, the name that an uploaded file had.")
    preview: Path | None = Field(None, description="Where the trainer writes a DataPreview, as JSON.")
    peer_losses: Path | None = Field(None, description="JSON: by rung, the loss of each job of the group.")


class Question(BaseModel):
    """All that an adapter's memory depends on."""

    device: Literal["cpu", "cuda"]
    base_model: str
    revision: str | None
    precision: Literal["bf16", "fp32"]
    quantize: Literal["none", "4bit"]
    gradient_checkpointing: bool
    rank: int
    target_modules: list[str]
    has_dropout: bool
    batch_size: int
    max_length: int
    method: Literal["sft", "dpo"] = "sft"
    modules_to_save: list[str] = []
    in_fp16: bool = Field(False, description="In place of bf16. Workers of 0.1.0 know no third precision.")

    @classmethod
    def about(cls, settings: AdapterSpec, device: str, has_bf16: bool) -> "Question":
        precision = ("bf16" if has_bf16 else "fp32") if settings.precision == "auto" else settings.precision
        chosen = {"device": device, "has_dropout": settings.dropout > 0, "in_fp16": precision == "fp16"}
        chosen["precision"] = "bf16" if precision == "fp16" else precision
        return cls.model_validate(settings.model_dump() | chosen)

    @property
    def true_precision(self) -> str:
        return "fp16" if self.in_fp16 else self.precision

    def as_settings(self) -> AdapterSpec:
        same = self.model_dump(exclude={"device", "has_dropout", "in_fp16"}) | {
            "precision": self.true_precision
        }
        return AdapterSpec(**same, dataset="none", dropout=0.1 * self.has_dropout)


class Answer(BaseModel):
    """Tensors alone, in MiB, with every example at full length."""

    error: str = ""
    weights_mb: Size = 0
    adapter_mb: Size = Field(0, description="Its weights and optimizer state.")
    activations_mb: Size = 0
    download_mb: Size = 0
    cache_mb_per_token: Size = Field(0, description="The keys and values that generation keeps.")
    # The rest is 0 from a trainer that can't stream or shard, and for a base that is quantized.
    recomputed_mb: Size = Field(0, description="The activations with gradient checkpointing.")
    window_mb: Size = Field(0, description="Streamed: the two largest weights.")
    unstreamed_mb: Size = Field(0, description="Streamed: the weights that are too small to stream.")
    block_mb: Size = Field(0, description="Sharded: the largest part that is gathered by itself.")
    head_mb: Size = Field(0, description="Sharded: what is gathered for a whole pass.")
    active_weights: float = Field(0, ge=0, le=1e15, description="How many weights a token is multiplied by.")
