"""The inventory as arrays, so that one request is tried on every node at once.

A *room* is a matrix with one column per node and these rows: free CPU thousandths, free RAM, free job
slots, the free MiB of each card, and minus the number of holders of each card. What a job takes (its
*charge*) is a column of the same shape, so any what-if is a sum. Every entry is a whole number, which
keeps those sums exact in any order.
"""

from collections.abc import Iterable
from dataclasses import fields
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .gpu_types import canonical_type, default_usable_mb, table_speed
from .model import Card, Files, Labels, Node, Settings

Floats = NDArray[np.float64]
Ints = NDArray[np.intp]
Flags = NDArray[np.bool_]
Columns = Ints | slice

EVERY_NODE = slice(None)
CPU, RAM, SLOTS, FIRST_CARD = 0, 1, 2, 3
UNLIMITED = 2.0**34

# The fields that `NodeArrays.set_readings` can change. Any other field counts as configuration.
_NODE_READINGS = {"cards", "ram_available_mb", "disk_free_mb", "models"}
_CARD_READINGS = {"foreign_mb", "holder", "unavailable"}
_node_configuration = attrgetter(*(field.name for field in fields(Node) if field.name not in _NODE_READINGS))
_card_configuration = attrgetter(*(field.name for field in fields(Card) if field.name not in _CARD_READINGS))


class CardKind(NamedTuple):
    """The traits that make cards interchangeable."""

    type: str
    total_mb: int | None
    usable_mb: int
    unified: bool
    speed: float
    cannot_run: frozenset[str] = frozenset()


def millis(cpus: float) -> int:
    return round(cpus * 1000)


class NodeArrays:
    """Nodes in name order. Card arrays are indexed [position on the node, node]; kind 0 is "no card"."""

    def __init__(self, nodes: Iterable[Node], settings: Settings) -> None:
        self.settings = settings
        self.nodes = sorted(nodes, key=lambda node: node.name)
        self.column = {node.name: at for at, node in enumerate(self.nodes)}
        if len(self.column) < len(self.nodes):
            raise ValueError("two nodes have the same name")
        self.cards = [_sorted_cards(node) for node in self.nodes]
        self.width = max(1, max(map(len, self.cards), default=0))
        self.free = slice(FIRST_CARD, FIRST_CARD + self.width)
        self.vacancy = slice(FIRST_CARD + self.width, FIRST_CARD + 2 * self.width)
        self.kinds, self.kind = self._sort_into_kinds()
        self.usable = np.array([kind.usable_mb for kind in self.kinds], dtype=float)[self.kind]
        self._at_least_one_mb = np.maximum(self.usable, 1)
        self.speed = np.array([kind.speed for kind in self.kinds])[self.kind]
        self.unified = np.array([kind.unified for kind in self.kinds])[self.kind]
        self.has_unified = bool(self.unified.any())
        self.card_count = int(np.count_nonzero(self.kind))
        self.top_speed = max(kind.speed for kind in self.kinds)
        self.up = np.array([not node.unavailable for node in self.nodes], dtype=bool)
        self.absent = np.array([node.absent for node in self.nodes], dtype=bool) & ~self.up
        self.restricted = any(node.open_to is not None for node in self.nodes)
        self.installed = self._installed()
        self._disk_free_mb = np.array([_or_infinite(node.disk_free_mb) for node in self.nodes])
        self._labelled: dict[frozenset[tuple[str, str]], Flags] = {}
        self._open: dict[str | None, Flags] = {}

    def position(self, column: int, index: int) -> int | None:
        """Return the position on its node of the card with this index; None if the card has gone."""
        cards = self.cards[column]
        if 0 <= index < len(cards) and cards[index].index == index:
            return index
        return next((at for at, card in enumerate(cards) if card.index == index), None)

    def labelled(self, labels: Labels) -> Flags:
        wanted = frozenset(labels.items())
        if wanted not in self._labelled:
            self._labelled[wanted] = np.array([wanted <= n.labels.items() for n in self.nodes], dtype=bool)
        return self._labelled[wanted]

    def open_to(self, user: str | None) -> Flags:
        """Return the nodes that take this user's jobs; None stands for an admin."""
        if user not in self._open:
            takes = [user is None or node.open_to is None or user in node.open_to for node in self.nodes]
            self._open[user] = np.array(takes, dtype=bool)
        return self._open[user]

    def set_readings(self, node: Node) -> int:
        """Replace a node by one with the `same_configuration`, and return its column."""
        column = self.column[node.name]
        self.nodes[column], self.cards[column] = node, _sorted_cards(node)
        self._disk_free_mb[column] = _or_infinite(node.disk_free_mb)
        return column

    def has_disk_for(self, files: Files) -> Flags:
        model_mb = files.model_mb and files.model_mb * ~self.has_model(files.model)
        return np.asarray(files.disk_mb + model_mb <= self._disk_free_mb)

    def has_model(self, model: str) -> Flags:
        return np.array([model in node.models for node in self.nodes], dtype=bool)

    def named(self, names: Iterable[str]) -> Flags:
        flags = np.zeros(len(self.nodes), dtype=bool)
        flags[[self.column[name] for name in names if name in self.column]] = True
        return flags

    def free_parts(self, room: Floats, at: Columns = EVERY_NODE) -> Floats:
        """Return how much of each card is free, from 0 to 1."""
        idle = np.where(room[self.vacancy] >= 0, 1.0, 0.0)
        return np.asarray(np.maximum(room[self.free] / self._at_least_one_mb[:, at], idle))

    def room_without_jobs(self, columns: Ints, used_ram_mb: Floats) -> Floats:
        """Return these nodes' room if our jobs, which use `used_ram_mb` on each, all ended.

        That is what is installed, less what other processes use and the cards that are out of service.
        """
        room = self.installed[:, columns]
        available_mb = [_or_infinite(self.nodes[column].ram_available_mb) for column in columns.tolist()]
        room[RAM] = np.minimum(room[RAM], available_mb + used_ram_mb)
        free, vacancy = room[self.free], room[self.vacancy]
        for node, column in enumerate(columns.tolist()):
            for at, card in enumerate(self.cards[column]):
                if card.unavailable:
                    free[at, node] = vacancy[at, node] = -1
                elif card.foreign_mb > 0:
                    free[at, node], vacancy[at, node] = self._beside_foreign(card, free[at, node])
        return room

    def _beside_foreign(self, card: Card, usable_mb: float) -> tuple[float, int]:
        """Return the free MiB and the vacancy of a card that other processes use."""
        if card.unified and card.total_mb:
            # The share that is held back exists for the system's own use, so that use comes out of it first.
            free_mb = min(usable_mb, card.total_mb - card.foreign_mb)
            return free_mb, -int(free_mb < usable_mb)
        desktop_mb = min(self.settings.desktop_mb, (card.total_mb or UNLIMITED) / 4)
        return usable_mb - card.foreign_mb, -(card.foreign_mb > desktop_mb)

    def _sort_into_kinds(self) -> tuple[list[CardKind], Ints]:
        kinds = [CardKind("", None, 0, False, 0.0)]
        known: dict[object, int] = {}
        numbers: list[int] = []
        for cards in self.cards:
            for card in cards:
                key = (card.type, card.total_mb, card.usable_mb, card.unified, card.speed, card.cannot_run)
                number = known.get(key)
                if number is None:
                    number = known[key] = len(kinds)
                    kinds.append(_kind_of(card))
                numbers.append(number)
            numbers += [0] * (self.width - len(cards))
        return kinds, np.array(numbers, dtype=np.intp).reshape(len(self.nodes), self.width).T.copy()

    def _installed(self) -> Floats:
        room = np.zeros((FIRST_CARD + 2 * self.width, len(self.nodes)))
        room[CPU] = [UNLIMITED if node.cpus is None else millis(node.cpus) for node in self.nodes]
        room[RAM] = [_ram_pool_mb(node) if node.ram_mb is None else node.ram_mb for node in self.nodes]
        room[SLOTS] = [UNLIMITED if node.slots is None else node.slots for node in self.nodes]
        room[self.free] = self.usable
        room[self.vacancy] = np.where(self.kind > 0, 0, -1)
        return room


def same_configuration(old: Node, new: Node) -> bool:
    """Return whether two versions of a node differ in nothing but live readings."""
    old_cards, new_cards = (list(map(_card_configuration, node.cards)) for node in (old, new))
    return _node_configuration(old) == _node_configuration(new) and old_cards == new_cards


def _sorted_cards(node: Node) -> list[Card]:
    return sorted(node.cards, key=attrgetter("index"))


def _or_infinite(mb: int | None) -> float:
    return np.inf if mb is None else float(mb)


def _kind_of(card: Card) -> CardKind:
    usable_mb = default_usable_mb(card.total_mb, card.unified) if card.usable_mb is None else card.usable_mb
    usable_mb = min(usable_mb or 0, card.total_mb or 0)
    speed = card.speed if card.speed and card.speed > 0 else table_speed(card.type)
    cannot_run = frozenset(what for what, _ in card.cannot_run)
    return CardKind(canonical_type(card.type), card.total_mb, usable_mb, card.unified, speed, cannot_run)


def _ram_pool_mb(node: Node) -> float:
    """Return the RAM of a node that declares none: its unified card's memory, or else no limit."""
    return max((card.total_mb for card in node.cards if card.unified and card.total_mb), default=UNLIMITED)
