"""The `resources` section of a job: what it needs of its nodes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema, model_validator

from gpufleet import units
from gpufleet.errors import InvalidField
from gpufleet.fields import AS_LIST, SIZE_SCHEMA, Count, Line, Names, SizeMb, Slug, Strict


def _is_auto(value: object) -> bool:
    return str(value).strip().lower() == "auto"


Vram = Annotated[
    int | Literal["auto"],
    BeforeValidator(lambda value: "auto" if _is_auto(value) else units.parse_size(value)),
    PlainSerializer(lambda value: value if value == "auto" else units.exact_size(value)),
    WithJsonSchema({"anyOf": [SIZE_SCHEMA.json_schema, {"const": "auto"}]}),
]


class Resources(Strict):
    nodes: Count = Field(1, ge=1, le=1024, description="More than 1: all start together or none does.")
    gpus: Count = Field(0, ge=0, le=1024, description="Per node; whole cards unless vram is given.")
    vram: Vram | None = Field(None, description="A share of each card, or auto to learn it.")
    cpus: Annotated[float, Field(gt=0, le=65536, strict=False)] = 1
    ram: SizeMb | None = None
    gpu_types: Names = []
    labels: dict[Line, Line] = Field({}, max_length=100)
    node: Slug | None = None
    exclude: Annotated[list[Slug], AS_LIST] = Field([], max_length=1000, description="Nodes to keep off.")

    @model_validator(mode="before")
    @classmethod
    def _vram_means_a_card(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("vram") is not None and data.get("gpus") is None:
            return {**data, "gpus": 1}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("vram", "gpu_types"):
            if getattr(self, key) and not self.gpus:
                raise InvalidField((key, "is set but the job asks for no card; set gpus to 1 or more"))
        if self.node and self.nodes > 1:
            raise InvalidField(("node", "pins the job to one node, but nodes is above 1; use labels"))
        if self.node and self.node.lower() in map(str.lower, self.exclude):
            raise InvalidField(("exclude", f"names {self.node}, which the job is pinned to; remove one"))
        return self
