"""One node of an inventory file. A key that is left out leaves the node's value as it is."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gpufleet.errors import InvalidField
from gpufleet.fields import Count, Line, Slug, Strict, Text
from gpufleet.units import MAX_SIZE_MB, parse_size


def _mebibytes(value: object) -> object:
    """Parse a count of MiB, perhaps with its thousands grouped, or a size with a unit."""
    if not isinstance(value, str):
        return value
    text = value.strip()
    if re.fullmatch(r"[0-9]{1,3}([,.'\u2019 \u00a0\u202f][0-9]{3})+", text):
        # Nobody means 24.564 MiB, so a dot before three digits is a separator too.
        return re.sub("[^0-9]", "", text)
    if re.fullmatch(r"[0-9,]+[.,]0{1,2}", text):
        return re.sub("[^0-9]", "", re.sub(r"[.,]0+$", "", text))
    return parse_size(text) if text[-1:].isalpha() else text


def _decimal(value: object) -> object:
    """Parse a percentage, or a number with a decimal comma."""
    if isinstance(value, str) and re.fullmatch(r"[0-9.,]+\s*%", value):
        return float(value.rstrip("% ").replace(",", ".")) / 100
    if isinstance(value, str) and re.fullmatch("[0-9]+,[0-9]{1,2}", value):
        return value.replace(",", ".")
    return value


def parse_labels(value: object) -> object:
    """Parse `room=lab2;owner=ann` into a mapping. Commas, bars and line breaks separate too."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ";".join(value)
    if not isinstance(value, str):
        return value
    labels = {}
    for pair in filter(None, (part.strip() for part in re.split(r"[;,|\n]", value))):
        key, equals, text = pair.partition("=")
        if not (equals and key.strip()):
            raise ValueError(f"{pair!r:.60} is not key=value; write labels as room=lab2;owner=ann")
        labels[key.strip()] = text.strip()
    return labels


Mebibytes = Annotated[Count, BeforeValidator(_mebibytes), Field(ge=1, le=MAX_SIZE_MB)]
Number = Annotated[float, BeforeValidator(_decimal)]
Labels = Annotated[dict[Line, Line], BeforeValidator(parse_labels), Field(max_length=100)]


class CardEntry(Strict):
    uuid: Line = ""
    type: Line = "unknown"
    vram_mb: Mebibytes | None = None
    memory_type: Annotated[
        Literal["discrete", "unified"], BeforeValidator(lambda text: str(text).lower())
    ] = "discrete"
    usable_share: Annotated[Number, Field(ge=0.01, le=1)] | None = None
    speed: Annotated[Number, Field(ge=0.001, le=1000)] | None = None


class NodeEntry(Strict):
    name: Slug
    host: Line = ""
    cpus: Annotated[Number, Field(gt=0, le=65536)] | None = None
    ram_mb: Mebibytes | None = None
    max_adapters: Annotated[Count, Field(le=10**6)] | None = Field(
        None, description="Job slots; 'none' for no limit."
    )
    labels: Labels = {}
    notes: Annotated[Text, Field(max_length=5000)] = ""
    gpus: list[CardEntry] = Field([], max_length=256)

    @field_validator("max_adapters", mode="before")
    @classmethod
    def _none_is_no_limit(cls, value: Any) -> Any:
        return None if str(value).lower() in ("none", "unlimited") else value

    @model_validator(mode="after")
    def _has_a_slot(self) -> Self:
        if self.max_adapters is not None and self.max_adapters < 1:
            raise InvalidField(
                ("max_adapters", "must be 1 or more, or none for no limit; cordon a node to stop using it")
            )
        return self
