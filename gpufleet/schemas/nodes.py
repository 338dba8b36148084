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
    url: str = Field("", description="The server's address, as other machines reach it.")


class Dataset(BaseModel):
    name: str
    description: str
    variable: str = Field(description="It holds the path in a job that names the data set.")
    paths: dict[str, str] = Field(description="By node. * stands for every other node.")
