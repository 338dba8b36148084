"""The plain records that estimates are made from."""

from dataclasses import dataclass, field
from typing import Literal

from ..model import JobId, Request

Outcome = Literal["completed", "failed", "cancelled", "clipped", "running"]

# A run that ends this close to its limit probably stopped itself because of it.
_NEAR_LIMIT = 0.95


@dataclass(frozen=True, slots=True)
class Work:
    """The traits by which a job is compared with earlier runs."""

    user: str = ""
    project: str = "default"
    name: str = ""
    command: str | tuple[str, ...] = ()
    """As submitted; a list is fine. For built-in kinds make one up, such as ("adapter", base_model)."""
    request: Request = field(default_factory=Request)
    time_limit_s: float | None = None
    size: float | None = None
    """An amount of work that run time grows with, where known, such as steps x batch size."""


@dataclass(frozen=True, slots=True)
class Run:
    """One attempt, ended or not."""

    id: JobId
    work: Work
    started_s: float
    duration_s: float | None = None
    """None while it runs."""
    outcome: Outcome = "completed"
    """"clipped" is for a run cut short by its time limit, a preemption or a lost node."""
    speed: float | None = None
    """Of its slowest card; None without cards."""
    card_type: str = ""
    simulated: bool = False
    peak_vram_mb: int | None = None
    """The most it used on any one card."""
    peak_ram_mb: int | None = None
    out_of_memory: Literal["", "vram", "ram"] = ""

    @property
    def is_running(self) -> bool:
        return self.duration_s is None or self.outcome == "running"

    @property
    def is_clipped(self) -> bool:
        limit = self.work.time_limit_s
        if self.is_running:
            return False
        return self.outcome == "clipped" or bool(limit and (self.duration_s or 0) >= _NEAR_LIMIT * limit)


@dataclass(frozen=True, slots=True)
class Progress:
    """How far a running job says it is."""

    done: float
    total: float
    per_s: float | None = None
    """Its recent rate, if known. Without it, the rate since the job's start is used."""
    age_s: float = 0.0
    """How long ago the job reported this."""
    source: str = "reported progress"
