"""Giving a borrowed workstation back to its owner: when they ask, and when their own work appears on it."""

from datetime import timedelta
from zoneinfo import ZoneInfo

from django.conf import settings
from django.utils import timezone

from fleet.accounts.models import User
from fleet.cluster import lending
from fleet.cluster.node_state import NodeView
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.inventory import invalidation
from fleet.inventory.models import Gpu, Node
from fleet.lifecycle import node_actions


def reclaim(node: Node, by: User, for_s: float) -> None:
    """Have others' jobs leave a node now, and keep them off it for a time."""
    with node_actions.changing(node):
        _check_borrowed(node, by)
        node.reclaimed_until = timezone.now() + timedelta(seconds=for_s)
        until = node.reclaimed_until.astimezone(ZoneInfo(node.zone)).isoformat(" ", "minutes")
        node.note(f"Taken back until {until}", by)


def lend(node: Node, by: User) -> None:
    """Let others use a node again in its hours, without waiting to see whether its owner comes back."""
    with node_actions.changing(node):
        _check_borrowed(node, by)
        node.reclaimed_until = None
        node.gpus.update(owner_until=None)
        node.note("Lent again", by)


def _check_borrowed(node: Node, by: User) -> None:
    node_actions.check_runs(node, by)
    if not lending.is_borrowed(node):
        advice = (
            f"`gpufleet nodes set {node} --owner NAME` gives it one, and `gpufleet nodes drain` empties it"
        )
        raise Refusal(f"{node} has no owner, so it is not borrowed. {advice}.")


def note_owners_work(fleet: list[NodeView]) -> bool:
    """Keep others off the cards that their owners use, and for a while after. Return whether that is news."""
    now, quiet = timezone.now(), timedelta(seconds=settings.OWNER_QUIET_S)
    used = [
        (view.node, card)
        for view in fleet
        if view.node.owner_id and view.node.online
        for card in view.cards
        # Renewed only now and then, as each change has the node read again.
        if (card.gpu.owner_until or now) < now + quiet * 0.8
        and lending.is_used_by_hand(card, lending.owner_of(view))
    ]
    for node, card in used:
        with exclusive():
            Gpu.objects.filter(pk=card.gpu.pk).update(owner_until=now + quiet)
            if (card.gpu.owner_until or now) <= now:
                what = card.holder or "another program"
                node.note(f"Card {card.gpu.index} is kept for {node.owner}, as {what} uses it.")
            invalidation.touch(node.pk)
    return bool(used)
