"""Models of jobs, their attempts and results, sweeps and adapters."""

import math
from datetime import datetime
from typing import Any, Literal

from pydantic import BaseModel, Field

from gpufleet.schemas.common import Page
from gpufleet.schemas.parallel import Parallel
from gpufleet.states import JobState, Reason
from gpufleet.units import show_bytes, show_duration, show_size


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
    suggested_changes: dict[str, Any] = Field({}, description="That change, as PATCH /jobs/{id} takes it.")
    others: str = Field("", description="A count of the candidates that are not listed.")


class Eta(BaseModel):
    """Seconds from now; null where unknown."""

    start_p50_s: float | None = None
    start_p90_s: float | None = None
    finish_p50_s: float | None = None
    finish_p90_s: float | None = None
    basis: str | None = None


class Layout(BaseModel):
    """A way to hold a fine-tune's base model. Sizes are for each card, or of RAM for a job that has none."""

    kind: Literal["whole", "sharded", "streamed", "4bit"]
    summary: str
    nodes: int
    gpus: int = Field(description="On each node.")
    least_mb: int = Field(description="With one row at a time.")
    memory_mb: int = Field(description="What it would reserve.")
    ram_mb: int = Field(0, description="Reserved on each node, for weights that wait in RAM.")
    step_s: float | None = Field(None, description="A rough time for a step at full `max_length`.")
    obstacle: str = Field("", description="Why it can't be had.")
    chosen: bool = False

    @property
    def figures(self) -> str:
        each = " each" * (self.nodes * max(1, self.gpus) > 1)
        if self.obstacle:
            return self.obstacle
        said = f"takes {show_size(self.memory_mb)} of {'VRAM' if self.gpus else 'RAM'}{each}"
        said += f" and {show_size(self.ram_mb)} of RAM" * bool(self.ram_mb)
        if self.step_s is None:
            return said
        time = show_duration(self.step_s) if self.step_s >= 10 else f"{max(self.step_s, 0.1):.1f} s"
        return f"{said}, and about {time} a step"

    def in_words(self) -> str:
        return f"{self.summary} ({self.figures})"


class Preview(BaseModel):
    placement: Placement
    eta: Eta
    notes: list[str] = []
    on_cpu: bool = Field(False, description="It is a fine-tune that gets no card. The first note says why.")
    layouts: list[Layout] = Field([], description="Of a fine-tune: the ways in which its base could be held.")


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
    layouts: list[Layout] = Field([], description="The ways that were compared, unless the whole base fits.")
    choice: str = Field("", description="Why the base is sharded or streamed.")

    @property
    def layout(self) -> Layout | None:
        """Return the chosen layout, unless the base is held whole."""
        return next((one for one in self.layouts if one.chosen and one.kind != "whole"), None)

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


class KeptFiles(BaseModel):
    """Files that were not sent, and stay on a node for a time."""

    node: str
    files: int
    size_bytes: int
    until: datetime
    fetching: bool

    def in_words(self) -> str:
        amount = f"{self.files:,} file{'s' * (self.files != 1)} ({show_bytes(self.size_bytes)})"
        if self.fetching:
            return f"{amount} being fetched from {self.node}"
        return f"{amount} kept on {self.node} until {self.until:%Y-%m-%d %H:%M} UTC"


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
    setting_up: bool = Field(False, description="Its environment is being built, or its image pulled.")
    kept: list[KeptFiles] = []


class Hold(BaseModel):
    """Cards that are held for use by hand."""

    node: str
    address: str
    variables: dict[str, str] = Field(description="Set these there, to stay on the held cards.")
    expires_at: datetime
    idle_since: datetime | None = Field(description="Set once none of its cards has worked for a while.")


class Booking(BaseModel):
    """The period of a hold with `start_at`, and the cards that are kept for it."""

    start_at: datetime
    end_at: datetime
    node: str | None = Field(description="Null while it has no place, and once it has ended.")
    gpus: list[int]
    warning: str = Field(description="What may make it start late; empty if nothing.")


class Service(BaseModel):
    """Where a job that listens on a port is reached."""

    url: str | None = Field(description="Behind your login or token. Null until the job first starts.")
    ready: bool
    share: Literal["owner", "project"] = "owner"

    def in_words(self) -> str | None:
        return self.url and self.url + ", not ready" * (not self.ready) + ", shared" * (
            self.share == "project"
        )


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
    non_finite: list[str] = Field([], description="Metrics whose latest value is NaN or infinite.")
    memory: Memory | None = None
    paused: bool = False
    on_cpu: bool = Field(False, description="It is a fine-tune that gets no card.")
    booking: Booking | None = None
    hold: Hold | None = Field(None, description="While a job of kind hold has its cards.")
    service: Service | None = None


class Standing(BaseModel):
    job_id: int
    name: str
    state: JobState
    reason: Reason | None
    params: dict[str, Any]
    progress: Progress | None
    metrics: dict[str, float]
    non_finite: list[str] = Field([], description="Metrics whose latest value is NaN or infinite.")
    adapter_id: int | None

    def value_of(self, metric: str) -> float | None:
        return math.nan if metric in self.non_finite else self.metrics.get(metric)


class Sweep(BaseModel):
    id: int
    name: str
    owner: str
    submitted_at: datetime
    job_ids: list[int]
    counts: dict[JobState, int]
    eta: Eta = Field(description="The first start and the last finish.")
    max_parallel: int | None = None
    early_stopping: bool
    sorted_by: str | None = Field(description="The metric that ranks the leaderboard.")
    direction: Literal["max", "min"] | None = Field(None, description="Which is better; null if unknown.")
    best_job_id: int | None = Field(None, description="The best so far, if any job can be called that.")
    leaderboard: list[Standing] = Field(description="Empty in a list of sweeps.")

    @property
    def metric_names(self) -> list[str]:
        return list(
            dict.fromkeys(name for one in self.leaderboard for name in (*one.metrics, *one.non_finite))
        )

    @property
    def ranking(self) -> str:
        """Say what orders the leaderboard, and which way."""
        metric = (self.sorted_by or "").removeprefix("-")
        if metric and self.metric_names and metric not in self.metric_names:
            return f"No job has reported {metric}. They have {', '.join(self.metric_names[:8])}."
        if self.direction:
            return f"By {metric}: {'higher' if self.direction == 'max' else 'lower'} is better."
        unknown = f"By {metric}. No goal says which way is better, so no job is called best."
        return unknown if metric else ""

    @property
    def ended(self) -> bool:
        return all(state.ended for state in self.counts)


class Cancelled(BaseModel):
    job_ids: list[int]
    not_allowed: int = Field(description="How many more matched, but are not yours to cancel.")


class Event(BaseModel):
    id: int = Field(description="As a cursor, it gives the events after this one.")
    at: datetime
    kind: str
    text: str


class LogLine(BaseModel):
    offset: int = Field(description="Of its first byte in the log.")
    text: str


class Metrics(Page[dict[str, Any]]):
    end: str = Field(description="Pass as cursor later, to get only the points that are new by then.")


class Artifact(BaseModel):
    path: str
    size_bytes: int
    sha256: str
    link: str = Field("", description="Where it leads, if it is a link to a folder. That is its content too.")
    executable: bool = False


class LiveFile(BaseModel):
    """A file of a running job, named as it will be among the artifacts."""

    path: str
    size_bytes: int
    modified_at: datetime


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
    file_names: dict[str, str] = Field({}, description="By ref, the names of its uploaded files.")
    kept_step: int | None = Field(None, description="With keep: best, the step of its weights and val_loss.")
    rows_skipped: int = 0
    rows_cut: int = 0
    data_remarks: list[str] = Field([], description="Which rows were skipped or cut, and why.")
    tags: list[str]
    size_bytes: int
    sha256: str
    created_at: datetime
