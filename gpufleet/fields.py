"""Validated field types shared by job specs, inventory files and requests."""

import difflib
import re
from typing import Annotated, Any

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    WithJsonSchema,
    model_validator,
)

from gpufleet import units
from gpufleet.errors import InvalidField

MAX_ID = 2**63 - 1
SLUG_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}"


def _scalar_text(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _storable(text: str) -> str:
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("holds a NUL or a broken Unicode character; remove it")
    return text


def _one_line(text: str) -> str:
    if re.search(r"[\x00-\x1f\x7f-\x9f]", text):
        raise ValueError("holds a line break or a control character; keep it to one line")
    return text.strip()


def _slug(text: str) -> str:
    if not re.fullmatch(SLUG_PATTERN, text):
        raise ValueError(
            f"{text!r:.70} is not a valid name; use up to 63 letters, digits, dots, dashes and "
            "underscores, starting with a letter or digit"
        )
    return text


def is_assigned(variable: str) -> bool:
    """Tell whether gpufleet sets a variable itself, to keep a job on its own cards and in its folders."""
    return variable.startswith("GPUFLEET_") or variable in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def is_deeper(value: object, levels: int) -> bool:
    """Tell whether lists and mappings are nested more than `levels` deep."""
    if not isinstance(value, list | dict):
        return False
    parts = value.values() if isinstance(value, dict) else value
    return not levels or any(is_deeper(part, levels - 1) for part in parts)


def _secret_name(text: str) -> str:
    # It is not quoted, as it may be the value, typed in the wrong place.
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,199}", text) or is_assigned(text):
        raise ValueError("must be the name of a variable that gpufleet does not set, such as HF_TOKEN")
    return text


def _not_bool(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"must be a number, not {str(value).lower()}")
    return value


def _as_list(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _as_ids(value: object) -> object:
    """Read ids as the pages show them too: `#2, #3`."""
    ids = str(value).replace(",", " ").split() if isinstance(value, int | str) else value
    return (
        [one.removeprefix("#") or one if isinstance(one, str) else one for one in ids]
        if isinstance(ids, list)
        else ids
    )


def _keyword(value: object) -> object:
    return value.strip().lower().replace("-", "_") if isinstance(value, str) else value


ANY_CASE = BeforeValidator(_keyword)
Text = Annotated[str, BeforeValidator(_scalar_text), AfterValidator(_storable)]
Line = Annotated[
    str,
    Field(max_length=200),
    BeforeValidator(_scalar_text),
    AfterValidator(_storable),
    AfterValidator(_one_line),
]
Slug = Annotated[
    Text, AfterValidator(_slug), WithJsonSchema({"type": "string", "pattern": f"^{SLUG_PATTERN}$"})
]
SecretName = Annotated[Text, AfterValidator(_secret_name)]
DatasetName = Annotated[Slug, AfterValidator(str.lower)]
Count = Annotated[int, BeforeValidator(_not_bool)]
Ids = Annotated[
    list[Annotated[Count, Field(ge=1, le=MAX_ID)]], Field(max_length=1000), BeforeValidator(_as_ids)
]
AS_LIST = BeforeValidator(_as_list)
Names = Annotated[list[Line], AS_LIST, Field(max_length=100)]
SIZE_SCHEMA = WithJsonSchema(
    {"type": "string", "pattern": "^[0-9.]+ ?[KMGTkmgt][Ii]?[Bb]?$", "examples": ["8GiB"]}
)
DURATION_SCHEMA = WithJsonSchema(
    {
        "type": "string",
        "pattern": "^(([0-9.]+ ?[dhms] ?)+|([0-9]+-)?[0-9]+:[0-9]{2}:[0-9]{2})$",
        "examples": ["2h"],
    }
)
SizeMb = Annotated[int, BeforeValidator(units.parse_size), PlainSerializer(units.exact_size), SIZE_SCHEMA]
Seconds = Annotated[
    float, BeforeValidator(units.parse_duration), PlainSerializer(units.exact_duration), DURATION_SCHEMA
]


class Strict(BaseModel):
    """Refuses unknown keys, naming the nearest right one. A key set to null takes its default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def advice_for(cls, key: str) -> str:
        nearest = difflib.get_close_matches(key.lower(), cls.model_fields, n=1, cutoff=0.55)
        return f"did you mean {nearest[0]}?" if nearest else f"the keys are {', '.join(cls.model_fields)}"

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        unknown = [ascii(key).strip("'")[:60] for key in data if key not in cls.model_fields][:10]
        if unknown:
            raise InvalidField(*((key, f"unknown key; {cls.advice_for(key)}") for key in unknown))
        return {key: value for key, value in data.items() if value is not None}
