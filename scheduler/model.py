"""The planner's inputs. Sizes are in MiB; times are seconds on the caller's one clock."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

JobId = int | str
"""Use one kind of id throughout a snapshot: ids break ties, so they must be comparable."""

Labels = Mapping[str, str]

HAS = "(has)"
"""The value of a label that stands for something on the node. Its key names that: "the trainer"."""


@dataclass(frozen=True, slots=True)
class Card:
    """One GPU or MIG slice. `index` is unique on its node."""

    index: int
    type: str
    """An NVML name ("NVIDIA GeForce RTX 4090") or a short one ("rtx-4090")."""
    total_mb: int | None
    """None when unknown: the card then takes only requests that name no size."""
    usable_mb: int | None = None
    """What shares may add up to. None means `default_usable_mb`."""
    unified: bool = False
    speed: float | None = None
    """Relative to an RTX 4090. None means `table_speed`."""
    simulated: bool = False
    foreign_mb: int = 0
    """Memory in use by anything but our jobs. Our jobs' use goes in `CardUse.used_mb`, never here."""
    holder: str = ""
    """Who holds `foreign_mb`, such as "python (pid 4242, alice)"."""
    unavailable: str = ""
    """Why it takes no jobs now ("quarantined"), to follow "is". It still counts for `check_fit`."""
    cannot_run: tuple[tuple[str, str], ...] = ()
    """The node's `HAS` labels that don't work here, each with why. It still counts for `check_fit`."""

    def obstacle_to(self, request: "Request") -> str:
        """Return why what the request needs doesn't work on this card, to follow its name; or ""."""
        return next(
            (f"can't run {what}: {why}" for what, why in self.cannot_run if what in request.labels), ""
        )


@dataclass(frozen=True, slots=True)
class Node:
    """One host. None for `cpus`, `ram_mb` or `slots` sets no limit."""

    name: str
    cpus: float | None = None
    ram_mb: int | None = None
    cards: tuple[Card, ...] = ()
    ram_available_mb: int | None = None
    """The live reading, with our jobs' present use already gone from it. It only takes room away."""
    slots: int | None = None
    labels: Labels = field(default_factory=dict)
    unavailable: str = ""
    """Why it takes no jobs now ("offline"), to follow "is". It still counts for `check_fit`."""
    open_to: frozenset[str] | None = None
    """The users whose jobs may run here, besides admins. None means everyone."""
    disk_free_mb: int | None = None
    models: frozenset[str] = frozenset()
    """The base models that it has downloaded."""
    absent: bool = False
    """It is only declared, and has never had a worker. Explanations name any other cause first."""
    why_lacking: Labels = field(default_factory=dict)
    """For `HAS` labels that it doesn't have, the cause, where that is known."""

    def able_to_run(self, request: "Request") -> "Node":
        """Return the node without the cards on which what the request needs doesn't work."""
        cards = tuple(card for card in self.cards if not (card.cannot_run and card.obstacle_to(request)))
        return self if len(cards) == len(self.cards) else replace(self, cards=cards)


@dataclass(frozen=True, slots=True)
class Files:
    """What a job puts on a node's disk: `disk_mb`, and `model_mb` more where `model` isn't there yet."""

    disk_mb: int = 0
    model: str = ""
    model_mb: int = 0

    def needs_mb(self, node: Node) -> int:
        return self.disk_mb + (0 if self.model in node.models else self.model_mb)


NO_FILES = Files()


@dataclass(frozen=True, slots=True)
class Request:
    """What a job needs on each of its `nodes`. Hashable, so equal requests share work."""

    nodes: int = 1
    gpus: int = 0
    vram_mb: int | None = None
    """Per card. None means whole cards."""
    exclusive: bool = False
    """With `vram_mb`: whole cards of at least that size."""
    cpus: float = 1
    ram_mb: int = 0
    gpu_types: tuple[str, ...] = ()
    labels: Labels = field(default_factory=dict)
    node: str | None = None
    gpu_fraction: float | None = None
    """Instead of `vram_mb`: this share of each card's usable memory, as traces give it."""
    files: Files = NO_FILES
    exclude: tuple[str, ...] = ()
    """Nodes that it must never run on."""

    def __hash__(self) -> int:
        return hash(
            (self.nodes, self.gpus, self.vram_mb, self.gpu_fraction, self.cpus, self.ram_mb, self.node)
        )


@dataclass(frozen=True, slots=True)
class Estimate:
    """A length of time, from `History.estimate` or `History.remaining`."""

    p50_s: float
    p90_s: float
    basis: str = ""
    clipped: bool = False
    """Runs behind it hit their time limit, so the truth may be longer."""
    speed: float | None = None
    """The card speed at which it holds; the planner rescales it for other cards. None: on any."""


@dataclass(frozen=True, slots=True)
class Job:
    """A queued job, or the job behind a `Running`."""

    id: JobId
    request: Request = field(default_factory=Request)
    user: str = ""
    project: str = "default"
    admin: bool = False
    priority: int = 50
    preemptible: bool = False
    submitted_s: float = 0.0
    time_limit_s: float | None = None
    estimate: Estimate | None = None
    """Its whole run time."""
    held: str = ""
    """A sentence saying why it may not start yet. A held job is neither planned nor reserved for."""
    avoid: frozenset[str] = frozenset()
    """Nodes it must keep off for now, such as one that just handed it back."""
    queued_s: float | None = None
    """When it last became ready (requeued, or no longer held). Ageing counts from here, if given."""
    after: tuple[JobId, ...] = ()
    """Unfinished parents of a held job. Only `forecast` reads it, to start the job once they end."""
    not_before_s: float | None = None
    """The time that a held job waits for. Likewise, only `forecast` reads it."""
    grace_s: float = 30.0
    """How long it may take to exit once it is told to stop, or reaches its time limit."""
    is_hold: bool = False
    """It keeps its room until its time limit, so a booking of that room before then is a clash."""
    size_pending: bool = False
    """Its request may yet change. It starts in free room, but nothing is stopped or reserved for it."""


@dataclass(frozen=True, slots=True)
class CardUse:
    """A job's part of one card. It is charged the larger of `reserved_mb` and `used_mb`."""

    index: int
    reserved_mb: int
    """For a whole card, the card's usable memory (0 when unknown)."""
    whole: bool = False
    used_mb: int = 0


@dataclass(frozen=True, slots=True)
class Allocation:
    """A job's part of one node. It is charged the larger of `ram_mb` and `ram_used_mb`."""

    node: str
    cards: tuple[CardUse, ...] = ()
    cpus: float = 0
    ram_mb: int = 0
    """Without the memory of unified cards, which the planner adds itself."""
    ram_used_mb: int = 0


@dataclass(frozen=True, slots=True)
class Running:
    """A job that holds resources, from its start until its processes are gone."""

    job: Job
    allocations: tuple[Allocation, ...]
    started_s: float = 0.0
    stopping: bool = False
    """Already told to stop: its room is counted on, and nothing more is preempted in its place."""
    remaining: Estimate | None = None
    """From `estimated_s`, on the cards it has. Without it, `job.estimate` and the time limit are used."""
    estimated_s: float | None = None
    """When `remaining` was estimated; None means now. The time since is taken off, leaving at least 1 s."""
    placed_s: float | None = None
    """When it was given its room, if that was before `started_s`."""


@dataclass(frozen=True, slots=True)
class Booking:
    """Room that is promised to a job for a period. The job is among the queued too, and is held there."""

    job: Job
    start_s: float
    end_s: float
    """It ends then, however late it started."""
    allocations: tuple[Allocation, ...] = ()
    """From `book` or `Plan.bookings`. Without them, a pass looks for a place."""
    since_s: float = 0.0
    """When it first got a place."""
    period: str = ""
    """Its times in words, to follow "booked"."""


@dataclass(frozen=True, slots=True)
class Loan:
    """The terms on which a node is lent. Its owner's jobs are free of them, and go first there."""

    node: str
    owner: str = ""
    hours: tuple[tuple[float, float], ...] = ((-math.inf, math.inf),)
    """The periods in which others' jobs may run there, in order and apart."""
    claimed: tuple[tuple[int, float], ...] = ()
    """The cards that its owner uses by hand: each one's index, and until when others keep off."""
    terms: str = "lent only in its hours"
    """The hours in words, to follow "is"."""


@dataclass(frozen=True, slots=True)
class Quota:
    """The most that a project, or a person, may hold at once. A share counts as its part of the card."""

    gpus: float | None = None
    cpus: float | None = None
    ram_mb: int | None = None
    jobs: int | None = None


@dataclass(frozen=True, slots=True)
class Settings:
    """The planner's settings; docs/scheduling.md explains each."""

    policy: str = "balanced"
    """One of `POLICIES`."""
    preemption: bool = True
    reservations: int = 1
    fair_share_s: float = 3 * 3600.0
    half_life_s: float = 24 * 3600.0
    ageing_s: float = 24 * 3600.0
    ageing_points: int = 10
    desktop_mb: int = 1024
    max_starts: int = 400
    max_candidates: int = 12
    max_explained: int = 200


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Everything a plan depends on. The order of nodes, running and queued jobs does not matter."""

    nodes: tuple[Node, ...] = ()
    running: tuple[Running, ...] = ()
    queued: tuple[Job, ...] = ()
    usage: Mapping[str, float] = field(default_factory=dict)
    """Decayed card-seconds per user as of now, running jobs included: see `accrue_usage`."""
    quotas: Mapping[str, Quota] = field(default_factory=dict)
    """By project."""
    recent: tuple[Request, ...] = ()
    """The requests of the last few hundred submissions: the job mix that placement keeps room for."""
    settings: Settings = field(default_factory=Settings)
    user_quotas: Mapping[str, Quota] = field(default_factory=dict)
    """By user, for their jobs in all projects."""
    draws_on: Mapping[str, str] = field(default_factory=dict)
    """For a project that counts against another's quota, that other."""
    bookings: tuple[Booking, ...] = ()
    """Those that have not started."""
    loans: tuple[Loan, ...] = ()
