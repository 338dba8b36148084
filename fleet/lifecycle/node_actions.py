"""What an admin or an owner does to a node. The API, the pages and the Django admin all come through here.

Each action returns what it did, in words.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from django.utils import timezone

from fleet.accounts.models import User
from fleet.core import changes
from fleet.core.errors import Forbidden, Refusal
from fleet.core.locking import exclusive
from fleet.inventory import card_settings, invalidation, node_settings, selection
from fleet.inventory.models import Gpu, Node
from fleet.lifecycle import launches
from gpufleet.inventory.changes import NodeChanges, NodeSelection
from gpufleet.units import show_duration


@contextmanager
def changing(node: Node) -> Iterator[None]:
    """Read a node again under the lock, and afterwards save it and have the planner look at it."""
    with exclusive():
        node.refresh_from_db()
        yield
        node.save()
        invalidation.touch(node.pk, plan=True)


def to_each(chosen: NodeSelection, act: Callable[[Node], str]) -> dict[Node, str]:
    """Apply an action to all of the chosen nodes or, if one of them refuses it, to none."""
    with exclusive():
        nodes = selection.selected(chosen)
        try:
            return {node: act(node) for node in nodes}
        except Refusal as error:
            raise type(error)(f"{error}{' No node was changed.' * (len(nodes) > 1)}") from None


def check_runs(node: Node, by: User) -> None:
    if not node.is_run_by(by):
        raise Forbidden(f"Only an admin, or a member who owns {node}, may do this. Ask an admin.")


def _check_not_retired(node: Node) -> None:
    if node.retired_at:
        raise Refusal(f"{node} is retired. Import it or enrol its worker again to bring it back.")


def change(node: Node, by: User, asked: NodeChanges) -> str:
    """Change a node's settings, or its cards'."""
    with changing(node):
        check_runs(node, by)
        if not (said := "; ".join(node_settings.change(node, by, asked))):
            return f"{node} had these settings already."
        node.note(f"Changed {said}", by)
    return f"{node}: changed {said}."


def cordon(node: Node, by: User, reason: str, gpu: int | None = None) -> str:
    """Keep new jobs off a node, or one of its cards. Running ones carry on, unless it is being drained."""
    with changing(node):
        check_runs(node, by)
        _check_not_retired(node)
        row, name = _node_or_card(node, gpu)
        if row.cordon_reason and not (by.is_superuser or row.cordoned_by_owner):
            raise Refusal(f"An admin has cordoned {name} already: {row.cordon_reason}")
        was = f" (before: {row.cordon_reason})" if row.cordon_reason not in ("", reason) else ""
        row.cordon_reason, row.cordoned_by_owner = reason, not by.is_superuser
        row.save(update_fields=["cordon_reason", "cordoned_by_owner"])
        stands = _standing_deadline(node)
        did = "Cordoned" if gpu is None else f"Card {gpu} cordoned"
        node.note(f"{did}: {reason}{was}{stands and '. '}{stands}", by)
    return f"{_opening(node, gpu)} is cordoned. {stands or 'Running jobs carry on.'}"


def _node_or_card(node: Node, gpu: int | None) -> tuple[Node | Gpu, str]:
    return (node, node.name) if gpu is None else (card_settings.card_at(node, gpu), f"card {gpu} of {node}")


def _opening(node: Node, gpu: int | None) -> str:
    return node.name if gpu is None else f"Card {gpu} of {node}"


def _standing_deadline(node: Node) -> str:
    if not node.drain_at or (node.drain_at <= timezone.now() and not node.launches.holding().exists()):
        return ""
    left = show_duration((node.drain_at - timezone.now()).total_seconds())
    when = f"in {left}, at {changes.in_words(node.drain_at)}"
    remedy = "To let them finish, put the node back in service, then cordon it."
    return f"The drain's deadline stands: jobs still running {when}, are stopped. {remedy}"


def uncordon(node: Node, by: User, gpu: int | None = None, cards: bool | None = None) -> str:
    """Put a node or a card back in service. For a node, an admin also ends a drain and lifts a quarantine.

    `cards` says whether a node's cordoned cards come back too. By default they do only if the node itself
    was in service, so that the end of a drain does not bring back a card that is out for a reason of its own.
    """
    with changing(node):
        check_runs(node, by)
        _check_not_retired(node)
        cordoned = [card for card in card_settings.cards_in_use(node) if card.cordon_reason]
        if gpu is not None:
            lifted = _lift_card(card_settings.card_at(node, gpu), by)
        else:
            with_cards = not (node.cordon_reason or node.quarantine_reason) if cards is None else cards
            lifted = _lift_node(node, by)
            for card in cordoned if with_cards else ():
                lifted += _lift_card(card, by) if by.is_superuser or card.cordoned_by_owner else []
            if not (lifted or by.is_superuser) and (cordoned or node.quarantine_reason):
                raise Forbidden(f"Only an admin may lift what keeps {node} or its cards out of service.")
        node.note(
            f"Lifted {', '.join(lifted)}" if lifted else "Put back in service, with no cordon to lift", by
        )
        remains = _what_remains(node, gpu)
    if not lifted:
        return " ".join([f"{_opening(node, gpu)} was not cordoned.", *remains])
    done = "" if remains else f"{_opening(node, gpu)} is back in service. "
    return " ".join([f"{done}Lifted{f' on {node}' * bool(remains)}: {', '.join(lifted)}.", *remains])


def _lift_node(node: Node, by: User) -> list[str]:
    if node.cordon_reason and not (by.is_superuser or node.cordoned_by_owner):
        raise Forbidden(
            f"An admin has cordoned {node} ({node.cordon_reason}), so only an admin may lift that."
        )
    lifted = [f"the {'drain' if node.drain_at else 'cordon'} ({node.cordon_reason})"] * bool(
        node.cordon_reason
    )
    node.cordon_reason, node.cordoned_by_owner, node.drain_at = "", False, None
    if by.is_superuser:
        lifted += ["the quarantine"] * bool(node.quarantine_reason)
        node.quarantine_reason, node.trusted_since = "", timezone.now()
    return lifted


def _lift_card(card: Gpu, by: User) -> list[str]:
    if card.cordon_reason and not (by.is_superuser or card.cordoned_by_owner):
        raise Forbidden(
            f"An admin has cordoned {card} ({card.cordon_reason}), so only an admin may lift that."
        )
    Gpu.objects.filter(pk=card.pk).update(cordon_reason="", cordoned_by_owner=False)
    return [f"the cordon of card {card.index} ({card.cordon_reason})"] * bool(card.cordon_reason)


def _what_remains(node: Node, gpu: int | None) -> list[str]:
    """Say what still keeps a node, or one of its cards, out of service."""
    cards = [] if gpu is not None else card_settings.cards_in_use(node)
    return [
        *[f"The node itself stays cordoned ({node.cordon_reason})."] * bool(node.cordon_reason),
        *["The node stays in quarantine."] * bool(node.quarantine_reason),
        *(
            f"Card {card.index} stays cordoned ({card.cordon_reason})."
            for card in cards
            if card.cordon_reason
        ),
    ]


def drain(node: Node, by: User, reason: str, deadline_s: float) -> str:
    """Cordon a node, and have the jobs that still run at the deadline stopped."""
    with changing(node):
        _check_not_retired(node)
        was = f" (the deadline was {changes.in_words(node.drain_at)})" if node.drain_at else ""
        node.cordon_reason, node.cordoned_by_owner = reason, False
        node.drain_at = timezone.now() + timedelta(seconds=deadline_s)
        node.note(f"Draining within {show_duration(deadline_s)}: {reason}{was}", by)
    return f"{node} is draining. Jobs still running in {show_duration(deadline_s)} are stopped{was}."


def revoke(node: Node, by: User) -> str:
    with changing(node):
        node.credential_digest, node.online = "", False
        node.note("Credential revoked", by)
    return f"{node} is shut out until its worker enrols again."


def declare_dead(node: Node, by: User) -> str:
    """Give up on a silent node's jobs now: those with retries move, the others fail."""
    with changing(node):
        if node.online:
            raise Refusal(f"{node} is still reporting, so it is not dead. Drain it instead.")
        for launch in node.launches.live():
            launches.abandon(launch, f"{by} declared {node} dead.")
        node.note("Declared dead", by)
    return f"{node} is declared dead."


def retire(node: Node, by: User) -> str:
    """Take a node out of the inventory. Its jobs, events and readings stay."""
    with changing(node):
        if node.retired_at:
            return f"{node} is retired."
        awaited = node.launches.live() if node.online else node.launches.holding().filter(abandoned=False)
        if awaited.exists():
            remedy = "Drain it" if node.online else "Declare it dead"
            raise Refusal(f"{node} still has jobs. {remedy} first.")
        for launch in node.launches.live():
            launches.end_on_retired_node(launch)
        node.retired_at, node.credential_digest, node.online = timezone.now(), "", False
        node.note("Retired", by)
    return f"{node} is retired."


def remove_lost_cards(node: Node, by: User) -> str:
    with changing(node):
        count = node.gpus.filter(missing=True, removed=False).update(removed=True)
        cards = f"{count} lost card{'s' * (count != 1)}"
        node.note(f"Removed {cards}", by)
    return f"Removed {cards} from {node}."
