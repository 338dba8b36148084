"""The fleet page's filters, which are kept in its address."""

from dataclasses import dataclass, fields
from typing import Self

from django.http import HttpRequest

from fleet.cluster.node_state import NodeView, once_per_view
from fleet.dashboard.availability import Reader
from gpufleet.states import NodeState


@dataclass(frozen=True)
class NodeFilter:
    node: str = ""
    """Words, each a part of a name, card type, label or state. The word `free` wants a free card."""
    label: str = ""
    type: str = ""
    state: str = ""
    free: str = ""
    mine: str = ""

    @classmethod
    def of(cls, request: HttpRequest) -> Self:
        return cls(**{field.name: request.GET.get(field.name, "").strip() for field in fields(cls)})

    @property
    def narrows(self) -> bool:
        return self != NodeFilter()

    def found(self, views: list[NodeView], reader: Reader) -> list[NodeView]:
        return [view for view in views if self._matches(view, reader)] if self.narrows else views

    def _matches(self, view: NodeView, reader: Reader) -> bool:
        words = self.node.lower().split()
        has_free = reader.room(view).free_cards > 0
        return (
            all(word in _text_of(view) or (word == "free" and has_free) for word in words)
            and self.label in ("", *_labels_of(view))
            and self.type in ("", *types_of(view))
            and self.state in ("", view.state)
            and (has_free or not self.free)
            and (reader.access(view).mine is not None or not self.mine)
        )

    def menus(self, views: list[NodeView]) -> list[tuple[str, str, str, list[str]]]:
        """List each menu's name, its words for no choice, what is chosen, and its options."""
        found = {
            "label": ("Any label", {label for view in views for label in _labels_of(view)}),
            "type": ("Any card", {name for view in views for name in types_of(view)}),
            "state": ("Any state", set(map(str, NodeState))),
        }
        return [
            (name, anything, chosen := getattr(self, name), sorted((options | {chosen}) - {""}))
            for name, (anything, options) in found.items()
        ]


@once_per_view
def types_of(view: NodeView) -> list[str]:
    return list(dict.fromkeys(card.gpu.type for card in view.cards))


@once_per_view
def _labels_of(view: NodeView) -> list[str]:
    return [f"{key}={value}" for key, value in view.node.labels.items()]


@once_per_view
def _text_of(view: NodeView) -> str:
    return " ".join([view.node.name, view.state, *_labels_of(view), *types_of(view)]).lower()
