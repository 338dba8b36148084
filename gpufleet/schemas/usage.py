"""Models of usage reports."""

from datetime import date
from typing import Literal

from pydantic import BaseModel, Field


class UsageRow(BaseModel):
    name: str
    simulated: bool
    allocated_gpu_hours: float
    used_gpu_hours: float | None = Field(description="Those times how busy the cards were; null if unknown.")
    busy_share: float | None
    jobs: int
    mean_wait_s: float | None
    longest_wait_s: float | None


class Usage(BaseModel):
    by: Literal["user", "project", "day"]
    since: date
    until: date
    rows: list[UsageRow]
