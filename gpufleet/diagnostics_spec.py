"""The sections of a job that tests nodes: a selftest, or a link test."""

from typing import Annotated

from pydantic import Field, field_validator

from gpufleet.fields import AS_LIST, Count, Seconds, Slug, Strict
from gpufleet.selftest_checks import named_by

REPORT_FILE = "report.json"
"""What each part of such a job leaves in its output folder."""


class SelftestOptions(Strict):
    gpus: Annotated[list[Annotated[Count, Field(ge=0, le=1023)]], AS_LIST] = Field(
        [], max_length=1024, description="The cards' indices. By default, those that are free when it starts."
    )
    only: Annotated[list[Slug], AS_LIST] = Field(
        [], max_length=50, description="The names of the checks to run. By default, all."
    )

    @field_validator("only")
    @classmethod
    def _names_checks(cls, words: list[str]) -> list[str]:
        named_by(words)
        return words


class SelftestSpec(SelftestOptions):
    node: Slug


class LinkTestOptions(Strict):
    duration: Seconds = Field(3, description="How long it sends in each direction.")
    timeout: Seconds = Field(15, description="How long it tries to connect.")

    @field_validator("duration", "timeout")
    @classmethod
    def _is_brief(cls, seconds: float) -> float:
        if not 0.1 <= seconds <= 60:
            raise ValueError("must be from 0.1s to 60s")
        return seconds


class LinkTestSpec(LinkTestOptions):
    nodes: Annotated[list[Slug], AS_LIST]

    @field_validator("nodes")
    @classmethod
    def _is_a_pair(cls, nodes: list[str]) -> list[str]:
        if len(nodes) != 2 or nodes[0].lower() == nodes[1].lower():
            raise ValueError("must name two different nodes")
        return nodes
