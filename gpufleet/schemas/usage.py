"""Models of usage reports."""

from datetime import date
from typing import Literal

from pydantic import BaseModel, Field


class Energy(BaseModel):
    energy_kwh: float | None = Field(None, description="What the cards drew; null without a power reading.")
    cost: float | None = Field(None, description="That at the report's price; null if there is none.")
    unmetered_gpu_hours: float = Field(0, description="With no power reading, and so not in the energy.")


class UsageRow(BaseModel):
    name: str
    simulated: bool
    allocated_gpu_hours: float
    used_gpu_hours: float | None = Field(description="Those times how busy the cards were; null if unknown.")
    busy_share: float | None
    jobs: int
    mean_wait_s: float | None
    longest_wait_s: float | None
    energy_kwh: float | None = Field(None, description="What its cards drew; null without a power reading.")
    cost: float | None = Field(None, description="That at the report's price; null if there is none.")
    unmetered_gpu_hours: float = Field(0, description="With no power reading, and so not in the energy.")
    unused_gpu_hours: float | None = Field(None, description="Held while under 2% busy; null if unknown.")
    unused_kwh: float | None = Field(None, description="The part of the energy that was drawn meanwhile.")
    unused_cost: float | None = None


class EnergyRow(Energy):
    """The energy of cards that no job held."""

    use: Literal["idle", "outside"] = Field(description="Doing nothing, or working outside gpufleet.")
    day: date | None = Field(description="In a report by day.")
    simulated: bool


class EnergyPrice(BaseModel):
    price_per_kwh: float | None = None
    currency: str = ""


class Usage(BaseModel):
    by: Literal["user", "project", "day"]
    since: date
    until: date
    rows: list[UsageRow]
    unheld: list[EnergyRow] = Field([], description="Empty in a report on one person or project.")
    total: Energy = Field(Energy(), description="Of the real cards in `rows` and `unheld`.")
    price_per_kwh: float | None = None
    currency: str = ""
