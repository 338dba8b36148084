"""Which cards a worker offers, and the names by which CUDA knows them."""

import re
from itertools import takewhile

from gpufleet.errors import UserError
from gpufleet.wire import CardReading


def name_for_cuda(cards: list[CardReading]) -> list[CardReading]:
    """Set each card's `cuda_name` where its NVML index would not select it. Give all of a host's cards.

    Jobs call int() on CUDA_VISIBLE_DEVICES, so a card is named by its place in bus order where that is sure.
    CUDA leaves out a card that it can't open, and numbers MIG in its own way. Then only a UUID is safe.
    """
    if any(card.mig_parent or not card.is_counted_by_cuda for card in cards):
        names = [card.uuid for card in cards]
    elif all(card.pci_address for card in cards):
        in_order = sorted(card.pci_address for card in cards)
        names = [str(in_order.index(card.pci_address)) for card in cards]
    else:
        return cards
    return [
        card if name == card.visible_as else card.model_copy(update={"cuda_name": name})
        for card, name in zip(cards, names, strict=True)
    ]


class CardChoice:
    """The cards that `--cards`, or the worker's own CUDA_VISIBLE_DEVICES, lets it offer."""

    def __init__(self, listing: str) -> None:
        entries = [entry.strip() for entry in listing.split(",")]
        self._entries = [entry for entry in entries if entry not in ("", "-1", "NoDevFiles")]
        self._decided: dict[str, bool] = {}
        for entry in self._entries:
            if not _is_card(entry):
                raise UserError(
                    f"--cards: {entry!r} is not a card's index or UUID. `nvidia-smi -L` lists them."
                )

    def offers(self, card: CardReading) -> bool:
        """Tell whether a card is chosen. The first answer stands, as indices shift when a card vanishes."""
        is_named = any(_names(entry, card) for entry in self._entries)
        return self._decided.setdefault(card.uuid, is_named) if card.uuid else is_named

    def unmatched(self, cards: list[CardReading]) -> list[str]:
        return [entry for entry in self._entries if not any(_names(entry, card) for card in cards)]


def listed_in(variable: str | None) -> str | None:
    """Return what a CUDA_VISIBLE_DEVICES lists, or None for all. As in CUDA, it ends at an invalid entry."""
    if variable is None or variable.strip().lower() == "all":
        return None
    return ",".join(takewhile(_is_card, (entry.strip() for entry in variable.split(","))))


def _is_card(entry: str) -> bool:
    return bool(re.fullmatch(r"[0-9]+|(GPU|MIG)-[\w-]+", entry))


def _names(entry: str, card: CardReading) -> bool:
    if entry.isdigit():
        return int(entry) == (card.index if card.parent_index is None else card.parent_index)
    return card.uuid.startswith(entry) or card.mig_parent.startswith(entry)
