"""Models of how a data-parallel attempt is going, as its rank 0 reports it."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

_Amount = Annotated[float, Field(ge=0, le=1e18)]
_Index = Annotated[int, Field(ge=0, le=10**9)]
_Name = Annotated[str, Field(max_length=200, pattern=r"^[^\x00]*$")]


class Rank(BaseModel):
    """Times and bytes are totals for the attempt."""

    rank: _Index
    node: _Name
    card: _Name
    samples_per_s: _Amount = Field(description="While it computes.")
    share: _Amount
    compute_s: _Amount
    average_s: _Amount
    idle_s: _Amount
    bytes_sent: int = Field(ge=0, le=10**18)
    alive: bool
    state: Literal["training", "benched", "released", "hung", "lost"] | None = Field(
        None, description="A benched rank keeps its card, and a released one does not. Older workers omit it."
    )


class AutoWay(BaseModel):
    """One way to train."""

    policy: Literal["sync", "cadence", "async"]
    backend: Literal["collective", "server"]
    compression: Literal["none", "bf16", "topk"]
    anchor: _Index | None
    ranks: list[_Index] = Field(min_length=1, description="Those that are given work.")


class AutoOption(AutoWay):
    samples_per_s: _Amount = Field(description="Expected.")
    worth: _Amount = Field(description="Of a sample, beside one that a rank trains on alone. An estimate.")


class AutoSpeed(BaseModel):
    rank: _Index
    samples_per_s: _Amount


class AutoLink(BaseModel):
    """A sum of n bytes over the ranks takes latency_s + n / bytes_per_s."""

    backend: Literal["collective", "server"]
    latency_s: _Amount
    bytes_per_s: _Amount


class AutoChoice(AutoWay):
    """What `policy: auto` chose last, and the figures that it went by."""

    step: int = Field(ge=0, le=10**18)
    speeds: list[AutoSpeed]
    links: list[AutoLink]
    model_bytes: int = Field(ge=0, le=10**18, description="Of the trainable parameters, in float32.")
    options: list[AutoOption] = Field(description="The chosen one first. Empty while the ranks are timed.")


class Parallel(BaseModel):
    """How a data-parallel attempt is going."""

    ranks: list[Rank] = Field(min_length=1)
    elapsed_s: _Amount
    anchor: _Amount | None = None
    divergence: _Amount | None = None
    together_samples_per_s: _Amount
    fastest_alone_samples_per_s: _Amount
    lost_nodes: list[_Index] = []
    hung_nodes: list[_Index] = Field([], description="The lost nodes whose ranks all hung.")
    released_nodes: list[_Index] = Field([], description="Given back to the fleet by `policy: auto`.")
    auto: AutoChoice | None = None
