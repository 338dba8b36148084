"""One node of an inventory file. A key that is left out leaves the node's value as it is."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from gpufleet.fields import Count, Line, Slug, Strict, Text
from gpufleet.hours import HoursText, ZoneName
from gpufleet.units import MAX_SIZE_MB, parse_size

MOST_CARDS, MOST_LABELS = 256, 100
LONGEST_NOTES = 5000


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
    """Parse `room=lab2;floor=3` into a mapping. Commas, bars and line breaks separate too.

    Labels that hold one of those are written as a JSON mapping. The word `none` is no labels.
    """
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ";".join(value)
    if not isinstance(value, str):
        return value
    if value.strip().lower() == "none":
        return {}
    if value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError('starts with { but is not JSON; write {"room": "a;b"}, or room=lab2') from None
    labels: dict[str, str] = {}
    for pair in filter(None, (part.strip() for part in re.split(r"[;,|\n]", value))):
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (equals and key):
            raise ValueError(f"{pair!r:.60} is not key=value; write labels as room=lab2;floor=3")
        if labels.setdefault(key, text) != text:
            raise ValueError(f"gives {key!r:.60} two values; keep one")
    return labels


def labels_text(labels: Mapping[str, str], separator: str = "; ") -> str:
    """Write labels so that `parse_labels` reads them back unchanged."""
    if any(re.search("[;,|={]", key) or re.search("[;,|]", value) for key, value in labels.items()):
        return json.dumps(labels, ensure_ascii=False)
    return separator.join(f"{key}={value}" for key, value in labels.items())


def _with_keys(labels: dict[str, str]) -> dict[str, str]:
    if "" in labels:
        raise ValueError("has a label without a key; write labels as room=lab2;floor=3")
    return labels


def none_is(cleared: object, *more_words: str) -> BeforeValidator:
    """Make a validator that reads the word `none`, or an empty text, as the value of a cleared setting."""
    words = ("", "none", *more_words)
    return BeforeValidator(lambda value: cleared if str(value).strip().lower() in words else value)


def _has_a_slot(slots: int | None) -> int | None:
    if slots is not None and slots < 1:
        raise ValueError("must be 1 or more, or none for no limit; cordon a node to stop using it")
    return slots


def _yes_or_no(value: object) -> object:
    word = str(value).strip().lower()
    if word not in ("true", "false", "yes", "no", "y", "n", "on", "off", "1", "0", "1.0", "0.0"):
        raise ValueError(f"must be yes or no, not {value!r:.60}")
    return word.removesuffix(".0")


def plain_notes(text: str) -> str:
    """Return notes with the line ends and margins that every file format keeps."""
    return re.sub(r"\r\n?", "\n", text).strip()


def _short_notes(text: str) -> str:
    if len(text) > LONGEST_NOTES:
        raise ValueError(f"has {len(text):,} characters; shorten it to {LONGEST_NOTES:,}")
    return text


Labels = Annotated[
    dict[Line, Line], Field(max_length=MOST_LABELS), BeforeValidator(parse_labels), AfterValidator(_with_keys)
]
Number = Annotated[float, BeforeValidator(_decimal)]
Mebibytes = Annotated[
    Annotated[Count, Field(ge=1, le=MAX_SIZE_MB), BeforeValidator(_mebibytes)] | None, none_is(None)
]
Share = Annotated[Annotated[Number, Field(ge=0.01, le=1)] | None, none_is(None)]
Speed = Annotated[Annotated[Number, Field(ge=0.001, le=1000)] | None, none_is(None)]
Slots = Annotated[
    Annotated[Count, Field(le=10**6)] | None, none_is(None, "unlimited"), AfterValidator(_has_a_slot)
]


class CardEntry(Strict):
    uuid: Line = ""
    type: Annotated[Line, AfterValidator(lambda text: text or "unknown")] = "unknown"
    vram_mb: Mebibytes = None
    memory_type: Annotated[
        Literal["discrete", "unified"], BeforeValidator(lambda text: str(text).lower())
    ] = "discrete"
    usable_share: Share = None
    speed: Speed = None


class NodeSettings(Strict):
    """What a file and a request both set on a node. `model_fields_set` says which keys were given."""

    host: Line = ""
    cpus: Annotated[Annotated[Number, Field(gt=0, le=65536)] | None, none_is(None)] = Field(
        None, description="As declared. What a worker finds counts instead."
    )
    ram_mb: Mebibytes = Field(None, description="As declared.")
    labels: Labels = Field({}, description="All of them.")
    trust_everyone: Annotated[bool, BeforeValidator(_yes_or_no), none_is(False)] = Field(
        False, description="Take everyone's jobs, though they run as the worker's own account."
    )
    owner: Line = Field("", description="The person whose workstation it is.")
    hours: Annotated[HoursText, none_is("")] = Field("", description="Such as 19:00-08:00; Sat-Sun.")
    time_zone: Annotated[ZoneName, none_is("")] = Field("", description="By default, the host's own.")
    notes: Annotated[Text, AfterValidator(plain_notes), AfterValidator(_short_notes)] = ""
    gpus: list[CardEntry] = Field([], max_length=MOST_CARDS, description="The declared cards.")


class NodeEntry(NodeSettings):
    name: Slug
    max_adapters: Slots = Field(None, description="Job slots; 'none' for no limit.")
