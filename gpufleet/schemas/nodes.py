"""Models of nodes, their cards and their data sets."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from gpufleet.states import NodeState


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
    usable_share: float | None = Field(None, description="Of its memory, if an admin has set one.")
    training_problem: str = Field("", description="Why it takes no training jobs, though it takes others.")


class Upgrade(BaseModel):
    state: Literal["waiting", "running", "succeeded", "failed", "cancelled"]
    detail: str

    @property
    def is_under_way(self) -> bool:
        return self.state in ("waiting", "running")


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
    containers: str = Field("", description="The engine for jobs with an image: docker, podman or empty.")
    containers_problem: str = Field("", description="Why an installed engine fails, or can't pass cards.")
    host: str = ""
    notes: str = ""
    declared_cpus: float | None = None
    declared_ram_mb: int | None = None
    trust_everyone: bool = False
    open_to: list[str] | None = Field(None, description="Whose jobs it takes besides admins'; null for all.")
    owner: str | None = None
    hours: str = Field("", description="When it is lent to others; empty for always.")
    time_zone: str = Field("", description="Of the hours, as set; empty for the host's own.")
    zone: str = Field("UTC", description="The time zone in which the hours are read.")
    reclaimed_until: datetime | None = None
    drain_at: datetime | None = Field(None, description="When a drain stops its jobs.")
    version: str | None = Field(None, description="Its worker's.")
    outdated: bool = Field(False, description="Its worker is older than the server.")
    torch: str | None = Field(None, description="The version that was tried on its cards.")
    training_problem: str = Field("", description="Why it can't train at all. Each card has its own too.")
    training_remedy: str = Field("", description="For the node's or its cards' training problem.")
    takes_upgrades: bool = Field(False, description="An admin can upgrade its worker from the server.")
    upgrade: Upgrade | None = Field(None, description="The latest that was asked for.")
    outcome: str = Field("", description="In the answer to an action or a change: what that did.")


class NodeOutcomes(BaseModel):
    nodes: list[Node]


class Alert(BaseModel):
    subject: str = Field(description="A node, a job, a person or the server.")
    node: str | None
    serious: bool
    what: str
    remedy: str


class Alerts(BaseModel):
    items: list[Alert]


class ImportResult(BaseModel):
    applied: bool
    created: list[str]
    updated: dict[str, list[str]]
    unchanged: list[str]
    notes: list[str]
    values: dict[str, list[str]] = Field({}, description="What each created node is given.")


class JoinToken(BaseModel):
    token: str
    uses: int
    expires_at: datetime
    url: str = Field("", description="The server's address, as other machines reach it.")
    script_sha256: str = Field(
        "", description="Of install.py, if hosts get the server's certificate from it."
    )
    command: str = Field("", description="The line that installs a worker on a host, and enrols it.")


class Dataset(BaseModel):
    name: str
    description: str
    variable: str = Field(description="It holds the path in a job that names the data set.")
    paths: dict[str, str] = Field(description="By node. * stands for every other node.")
    missing_on: list[str] = Field([], description="The nodes whose worker does not find its path.")
    unchecked_on: list[str] = Field([], description="The nodes that have not said whether they have it.")
    warning: str = ""
