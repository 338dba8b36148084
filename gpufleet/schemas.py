"""What the REST API answers. The server writes these models and the client reads them."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field

from gpufleet.states import JobState, NodeState, Reason
from gpufleet.units import show_size

T = TypeVar("T")


class Page(BaseModel, Generic[T]):
    items: list[T]
    next: str | None = Field(description="Pass as cursor for the next page; null on the last.")


class Candidate(BaseModel):
    node: str
    gpu: int | None
    fits: bool
    score: float | None
    reason: str
    factors: dict[str, float] = {}
    simulated: bool = False


class Placement(BaseModel):
    summary: str
    nodes: list[str] = []
    candidates: list[Candidate] = []
    suggestion: str = Field("", description="The smallest change that would start a waiting job now.")
    others: str = Field("", description="A count of the candidates that are not listed.")


class Eta(BaseModel):
    """Seconds from now; null where unknown."""

    start_p50_s: float | None = None
    start_p90_s: float | None = None
    finish_p50_s: float | None = None
    finish_p90_s: float | None = None
    basis: str | None = None


class Preview(BaseModel):
    placement: Placement
    eta: Eta
    notes: list[str] = []


class Progress(BaseModel):
    step: float
    total_steps: float


class Memory(BaseModel):
    """An adapter job's estimate. `total_mb` includes a margin, and is null if none could be made."""

    device: Literal["cpu", "cuda"] | None = None
    weights_mb: int = 0
    adapter_mb: int = 0
    activations_mb: int = 0
    runtime_mb: int = 0
    total_mb: int | None = None
    basis: str

    @property
    def parts(self) -> dict[str, int]:
        return {
            "base model": self.weights_mb,
            "adapter and optimizer": self.adapter_mb,
            "activations": self.activations_mb,
            "runtime": self.runtime_mb,
        }

    def in_words(self) -> str:
        listed = ", ".join(f"{name} {show_size(mb)}" for name, mb in self.parts.items())
        kind = "VRAM" if self.device == "cuda" else "RAM"
        return f"{show_size(self.total_mb)} of {kind} ({listed}, and a margin)"


class AttemptCard(BaseModel):
    node: str
    index: int
    type: str
    vram_mb: int | None
    whole: bool
    simulated: bool


_Amount = Annotated[float, Field(ge=0, le=1e18)]
_Name = Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]


class Rank(BaseModel):
    """Times and bytes are totals for the attempt."""

    rank: int = Field(ge=0, le=10**9)
    node: _Name
    card: _Name
    samples_per_s: _Amount = Field(description="While it computes.")
    share: _Amount
    compute_s: _Amount
    average_s: _Amount
    idle_s: _Amount
    bytes_sent: int = Field(ge=0, le=10**18)
    alive: bool


class Parallel(BaseModel):
    """How a data-parallel attempt is going."""

    ranks: list[Rank] = Field(min_length=1)
    elapsed_s: _Amount
    anchor: _Amount | None = None
    divergence: _Amount | None = None
    together_samples_per_s: _Amount
    fastest_alone_samples_per_s: _Amount
    lost_nodes: list[Annotated[int, Field(ge=0, le=10**9)]] = []


class Attempt(BaseModel):
    number: int
    state: JobState
    reason: Reason | None
    detail: str
    exit_code: int | None
    nodes: list[str]
    gpus: list[AttemptCard]
    simulated: bool
    placed_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    peak_vram_mb: int | None
    peak_ram_mb: int | None
    parallel: Parallel | None = None
    shared_with: list[int] = Field([], description="The other jobs on its copy of the base model.")


class Job(BaseModel):
    id: int
    name: str
    project: str
    owner: str
    kind: str
    state: JobState
    reason: Reason | None
    detail: str
    exit_code: int | None
    priority: int
    cancel_requested: bool
    submitted_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    progress: Progress | None
    attempts: list[Attempt]
    placement: Placement
    eta: Eta
    adapter_id: int | None
    spec: dict[str, Any]
    sweep_id: int | None = None
    params: dict[str, Any] = Field({}, description="Its own values in its sweep.")
    metrics: dict[str, float] = Field({}, description="The latest value of each.")
    memory: Memory | None = None


class Sweep(BaseModel):
    id: int
    name: str
    owner: str
    submitted_at: datetime
    job_ids: list[int]
    counts: dict[JobState, int]
    eta: Eta = Field(description="The first start and the last finish.")
    early_stopping: bool
    sorted_by: str | None = Field(description="The metric that ranks the leaderboard.")
    leaderboard: list["Standing"]

    @property
    def ended(self) -> bool:
        return all(state.ended for state in self.counts)


class Standing(BaseModel):
    job_id: int
    name: str
    state: JobState
    reason: Reason | None
    params: dict[str, Any]
    progress: Progress | None
    metrics: dict[str, float]
    adapter_id: int | None


class Event(BaseModel):
    id: int = Field(description="As a cursor, it gives the events after this one.")
    at: datetime
    kind: str
    text: str


class Artifact(BaseModel):
    path: str
    size_bytes: int
    sha256: str


class Upload(BaseModel):
    ref: str = Field(description="Give this as a job's code or adapter.dataset.")
    sha256: str
    size_bytes: int


class GpuProcess(BaseModel):
    pid: int | None
    vram_mb: int | None
    user: str
    command: str
    job_id: int | None


class Gpu(BaseModel):
    uuid: str | None
    index: int
    type: str
    memory_type: Literal["discrete", "unified"]
    vram_total_mb: int | None
    vram_used_mb: int | None
    vram_usable_mb: int | None
    vram_reserved_mb: int
    vram_foreign_mb: int | None
    utilization_pct: float | None
    temperature_c: float | None
    power_w: float | None
    speed: float
    healthy: bool
    cordoned: bool
    reason: str
    simulated: bool
    attributed: bool
    processes: list[GpuProcess]


class Node(BaseModel):
    name: str
    state: NodeState
    reason: str
    enrolled: bool
    address: str
    labels: dict[str, str]
    slots: int | None
    cpus: float | None
    cpu_pct: float | None
    ram_total_mb: int | None
    ram_available_mb: int | None
    disk_free_mb: int | None
    enforcement: str | None
    last_seen_at: datetime | None
    differences: list[str] = Field(description="Where the hardware found is not what was declared.")
    gpus: list[Gpu]


class ImportResult(BaseModel):
    applied: bool
    created: list[str]
    updated: dict[str, list[str]]
    unchanged: list[str]
    notes: list[str]


class JoinToken(BaseModel):
    token: str
    uses: int
    expires_at: datetime


class Adapter(BaseModel):
    id: int
    name: str
    job_id: int
    owner: str
    base_model: str
    rank: int
    steps: int | None
    first_loss: float | None
    last_loss: float | None
    val_loss: float | None
    base_revision: str | None
    data_sha256: str | None
    settings: dict[str, Any] = Field(description="Empty for another person's.")
    tags: list[str]
    size_bytes: int
    sha256: str
    created_at: datetime


class Identity(BaseModel):
    username: str
    admin: bool
    version: str
    server_time: datetime


class Problem(BaseModel):
    field: str
    message: str


class Error(BaseModel):
    detail: str
    errors: list[Problem] = []


class LoginLink(BaseModel):
    url: str


class Metrics(Page[dict[str, Any]]):
    end: str = Field(description="Pass as cursor later, to get only the points that are new by then.")
