"""The planner's results. `dataclasses.asdict` turns any of these into plain JSON data."""

from dataclasses import dataclass, field

from .model import Allocation, Booking, JobId


@dataclass(frozen=True, slots=True)
class Candidate:
    """One place that was considered. A higher `score` is better; it is None where the job does not fit."""

    node: str
    gpu: int | None
    fits: bool
    score: float | None
    reason: str
    factors: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Explanation:
    """The `placement` of the REST API. Equal waiting requests share one object: do not change it."""

    summary: str
    nodes: tuple[str, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    others: str = ""
    """The nodes left out of `candidates`, counted by cause."""
    suggestion: str = ""
    """For a waiting job, the smallest change that would start it now."""
    suggested: tuple[tuple[str, object], ...] = ()
    """That change: a field of `Request`, and its new value."""


@dataclass(frozen=True, slots=True)
class Start:
    """Start this job on all of `allocations`, in rank order, or on none."""

    job_id: JobId
    allocations: tuple[Allocation, ...]
    explanation: Explanation


@dataclass(frozen=True, slots=True)
class Preemption:
    """Stop `victim_id` with its grace and requeue it. `for_id` starts in a later plan, once it is gone."""

    victim_id: JobId
    for_id: JobId
    reason: str


@dataclass(frozen=True, slots=True)
class Eviction:
    """Stop a job with its grace and requeue it, for a booking or for the owner of `node`."""

    job_id: JobId
    reason: str
    node: str = ""


@dataclass(frozen=True, slots=True)
class BookingState:
    """A booking with its place from now on, and a sentence on what may make it late, if anything may."""

    booking: Booking
    obstacle: str = ""


@dataclass(frozen=True, slots=True)
class Wait:
    """Why a job stays queued. No text in it depends on the time or on the job's place in the queue."""

    job_id: JobId
    cause: str
    """held, quota, impossible, resources, reserved (it has a reservation), behind (another job has),
    preempting, or deferred (the pass reached `max_starts`)."""
    explanation: Explanation


@dataclass(frozen=True, slots=True)
class Plan:
    """One pass over the queue. `starts` and `waits` are in queue order."""

    starts: tuple[Start, ...] = ()
    preemptions: tuple[Preemption, ...] = ()
    waits: tuple[Wait, ...] = ()
    more: bool = False
    """The pass stopped at `max_starts`: commit it and plan again at once."""
    evictions: tuple[Eviction, ...] = ()
    bookings: tuple[BookingState, ...] = ()
    """Those that neither start nor are over."""
    next_s: float | None = None
    """When bookings or lending hours next call for a pass, even if nothing else happens."""


@dataclass(frozen=True, slots=True)
class Misfit:
    """Why no state of the fleet could run a request."""

    field: str
    """gpus, vram, cpus, ram, nodes, gpu_types, labels or node; empty for what a node must have."""
    message: str


@dataclass(frozen=True, slots=True)
class Eta:
    """A job's forecast, in seconds from now; None where unknown. A running job starts at 0."""

    job_id: JobId
    start_p50_s: float | None = None
    start_p90_s: float | None = None
    finish_p50_s: float | None = None
    finish_p90_s: float | None = None
    basis: str = ""
    allocations: tuple[Allocation, ...] = ()
    """Where it runs, or is expected to; empty where unknown."""


@dataclass(frozen=True, slots=True)
class Preview:
    """What would happen to a job submitted now."""

    starts_now: bool
    explanation: Explanation
    eta: Eta
    misfit: Misfit | None = None
