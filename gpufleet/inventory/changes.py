"""Requests that change nodes, and the choice of the nodes that they apply to."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from gpufleet.errors import InvalidField
from gpufleet.fields import AS_LIST, Count, Line, Names, Strict
from gpufleet.inventory.schema import Labels, NodeSettings, Share, Slots, Speed

CardIndex = Annotated[Count, Field(ge=0, le=10**6)]
# The names that a node's own JSON and an inventory file have for the same settings.
_ALIASES = {"declared_cpus": "cpus", "declared_ram_mb": "ram_mb", "max_adapters": "slots"}
_CLEARABLE = {*NodeSettings.model_fields, "slots", "usable_share", "speed"}


class NodeChanges(NodeSettings):
    """A key that is left out stays as it is. One that is null or empty is cleared."""

    slots: Slots = Field(None, description="Jobs at once.")
    add_labels: Labels = Field({}, description="These are set, and the others kept.")
    remove_labels: Names = Field([], description="Their keys.")
    gpu: CardIndex | None = Field(None, description="The card of usable_share and speed. By default, all.")
    usable_share: Share = Field(None, description="Of a card's memory, 0 to 1.")
    speed: Speed = Field(None, description="Of a card. An RTX 4090 is 1.")

    @model_validator(mode="before")
    @classmethod
    def _null_clears(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if twice := next((key for key, same in _ALIASES.items() if key in data and same in data), None):
            raise InvalidField((twice, f"is another name for {_ALIASES[twice]}; give one of them"))
        named = {_ALIASES.get(key, key): value for key, value in data.items()}
        cleared = [key for key, value in named.items() if value is None and key in _CLEARABLE]
        return named | {key: [] if key == "gpus" else "" for key in cleared}

    @model_validator(mode="after")
    def _agrees_with_itself(self) -> Self:
        if self.gpu is not None and not self.model_fields_set & {"usable_share", "speed"}:
            raise InvalidField(("gpu", "only says which card gets usable_share or speed; give one of those"))
        if both := next((key for key in self.remove_labels if key in self.add_labels), None):
            raise InvalidField(("remove_labels", f"has {both}, which is also added; keep one"))
        if odd := next((key for key in self.remove_labels if "=" in key), None):
            raise InvalidField(("remove_labels", f"takes keys alone; write {odd.partition('=')[0]}"))
        return self


class NodeSelection(Strict):
    """Which nodes. Give one of the three."""

    nodes: Annotated[list[Line], AS_LIST] = Field([], max_length=5000, description="Their names.")
    with_labels: Labels = Field({}, description="Those that have all of these labels.")
    all: bool = Field(False, description="Every node that is not retired.")

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(map(bool, (self.nodes, self.with_labels, self.all))) != 1:
            raise InvalidField(("nodes", "give the nodes' names, with_labels or all: just one of the three"))
        return self
