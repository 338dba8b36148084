"""What an admin does to a node. The API, the pages and the Django admin all come through here."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.utils import timezone

from fleet.accounts.models import User
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import Gpu, Node
from fleet.lifecycle import launches
from gpufleet.errors import InvalidInput
from gpufleet.units import show_duration


@contextmanager
def _changing(node: Node) -> Iterator[None]:
    with exclusive():
        node.refresh_from_db()
        yield
        node.save()
        invalidation.touch(node.pk, plan=True)


def _card(node: Node, index: int) -> Gpu:
    cards = node.gpus.filter(found=node.cards_found, removed=False)
    if card := cards.filter(index=index).order_by("missing").first():
        return card
    indices = ", ".join(str(card.index) for card in cards) or "none"
    raise InvalidInput(("gpu", f"{node} has no card {index}; its cards are {indices}"))


def cordon(node: Node, by: User, reason: str, gpu: int | None = None) -> None:
    """Keep new jobs off a node, or one of its cards. Running ones carry on."""
    with _changing(node):
        if gpu is None:
            node.cordon_reason = reason
        else:
            Gpu.objects.filter(pk=_card(node, gpu).pk).update(cordon_reason=reason)
        node.note(f"{'Cordoned' if gpu is None else f'Card {gpu} cordoned'}: {reason}", by)


def uncordon(node: Node, by: User, gpu: int | None = None) -> None:
    """Put a node or a card back in service. For a node, also end a drain and lift a quarantine."""
    with _changing(node):
        if gpu is None:
            node.cordon_reason = node.quarantine_reason = ""
            node.drain_at, node.trusted_since = None, timezone.now()
        else:
            Gpu.objects.filter(pk=_card(node, gpu).pk).update(cordon_reason="")
        node.note("Back in service" if gpu is None else f"Card {gpu} back in service", by)


def drain(node: Node, by: User, reason: str, deadline_s: float) -> None:
    """Cordon a node, and have the jobs that still run at the deadline stopped."""
    with _changing(node):
        node.cordon_reason, node.drain_at = reason, timezone.now() + timedelta(seconds=deadline_s)
        node.note(f"Draining within {show_duration(deadline_s)}: {reason}", by)


def revoke(node: Node, by: User) -> None:
    with _changing(node):
        node.credential_digest, node.online = "", False
        node.note("Credential revoked", by)


def declare_dead(node: Node, by: User) -> None:
    """Give up on a silent node's jobs now: those with retries move, the others fail."""
    with _changing(node):
        if node.online:
            raise Refusal(f"{node} is still reporting, so it is not dead. Drain it instead.")
        for launch in node.launches.live():
            launches.abandon(launch, f"{by} declared {node} dead.")
        node.note("Declared dead", by)


def retire(node: Node, by: User) -> None:
    """Take a node out of the inventory. Its jobs, events and readings stay."""
    with _changing(node):
        awaited = node.launches.live() if node.online else node.launches.holding().filter(abandoned=False)
        if awaited.exists():
            remedy = "Drain it" if node.online else "Declare it dead"
            raise Refusal(f"{node} still has jobs. {remedy} first.")
        for launch in node.launches.live():
            launches.end_on_retired_node(launch)
        node.retired_at, node.credential_digest, node.online = timezone.now(), "", False
        node.note("Retired", by)


def remove_lost_cards(node: Node, by: User) -> None:
    with _changing(node):
        count = node.gpus.filter(missing=True, removed=False).update(removed=True)
        node.note(f"{count} lost card(s) removed", by)
