"""Models of the results of selftests and link tests."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

CheckResult = Literal["passed", "failed", "skipped"]
LinkFailure = Literal["refused", "filtered", "unreachable", "wrong_address", "port_in_use", "stalled"]


class SelftestCheck(BaseModel):
    name: str
    result: CheckResult
    detail: str
    device: str


class SelftestCard(BaseModel):
    index: int
    type: str
    simulated: bool
    dtype: str = ""
    tflops: float | None = Field(None, description="Of dense matrix products in that dtype.")
    tokens_per_s: float | None = None
    speed: float | None = Field(None, description="An RTX 4090 is 1. Null if simulated, or not measured.")


class Selftest(BaseModel):
    job_id: int = Field(description="Its log has the report as text.")
    node: str
    at: datetime
    passed: bool
    problem: str
    device: str
    cards: list[SelftestCard] = Field(description="Those that it was given. Empty on a node without any.")
    checks: list[SelftestCheck]
    versions: dict[str, str]


class LinkTest(BaseModel):
    """One direction of a link test: `source` connected to `target`, and sent to it."""

    job_id: int
    at: datetime
    source: str
    target: str
    address: str = Field(description="The target's, as jobs are given it.")
    port: int
    interface: str = Field(description="The target's, which NCCL and gloo are told to use. Empty if none is.")
    latency_ms: float | None = Field(description="The median round trip.")
    mbit_per_s: float | None = Field(description="Of one TCP connection.")
    failure: LinkFailure | None
    problem: str = Field(description="The failure's cause and remedy.")
    warning: str

    @property
    def result(self) -> str:
        return (self.failure or "works").replace("_", " ")

    @property
    def figures(self) -> str:
        """Return the speed and the latency in words, as far as they were measured."""
        rate, found = self.mbit_per_s, []
        if rate is not None:
            found.append(f"{rate / 1000:.1f} Gbit/s" if rate >= 999.5 else f"{rate:.3g} Mbit/s")
        if self.latency_ms is not None:
            found.append(f"{self.latency_ms:.{2 if self.latency_ms < 10 else 0}f} ms")
        return ", ".join(found)
