"""Upgrading workers to the server's own code, one node at a time. A failure stops those that wait."""

import uuid
from datetime import timedelta

from django.utils import timezone

from fleet.accounts.models import User
from fleet.core.locking import exclusive
from fleet.inventory import invalidation, versions
from fleet.inventory.models import Node

WAITING, RUNNING, SUCCEEDED, FAILED, CANCELLED = "waiting", "running", "succeeded", "failed", "cancelled"
# A worker syncs while it installs, and is silent only while it changes over.
GIVE_UP_AFTER = timedelta(minutes=10)


def request(node: Node, by: User, reinstall: bool = False) -> str:
    """Put a node in line for an upgrade. Return what was done, or why nothing was."""
    with exclusive():
        node.refresh_from_db()
        if node.upgrade_state in (WAITING, RUNNING):
            return f"The upgrade of {node} is {node.upgrade_state} already."
        if node.retired_at or not node.credential_digest:
            return f"{node} has no worker to upgrade."
        if not (reinstall or versions.is_outdated(node)):
            return f"{node} is up to date."
        if not node.facts.get("takes_upgrades"):
            return (
                f"{node} can't be upgraded from here: its worker was installed by hand, or with "
                '--no-upgrades. Run the command from "Add a node" on it, with its --home.'
            )
        node.upgrade_id = uuid.uuid4().hex
        _record(node, WAITING, "", by)
    return f"{node} will be upgraded in its turn{'' if node.online else ', once it is online'}."


def cancel(node: Node, by: User) -> str:
    """Take a node out of the line. One that is installing stops, and keeps its old worker."""
    with exclusive():
        node.refresh_from_db()
        if node.upgrade_state not in (WAITING, RUNNING):
            return f"No upgrade of {node} is under way."
        _record(node, CANCELLED, "", by)
    return f"The upgrade of {node} is cancelled."


def advance(node: Node) -> str:
    """Move a node's upgrade on at its sync. Return the upgrade's id while its worker is to carry it out."""
    if node.upgrade_state == RUNNING and _result_of(node) is None:
        return node.upgrade_id
    if node.upgrade_state == RUNNING or (node.upgrade_state == WAITING and not _is_anothers_turn()):
        with exclusive():
            node = Node.objects.get(pk=node.pk)
            if node.upgrade_state == RUNNING and (result := _result_of(node)) is not None:
                _end(node, result)
            elif node.upgrade_state == WAITING and not _is_anothers_turn():
                if silent := Node.objects.filter(upgrade_state=RUNNING).first():
                    _end(silent, "Its worker fell silent. Look at its log on the host.")
                else:
                    _record(node, RUNNING)
    return node.upgrade_id if node.upgrade_state == RUNNING else ""


def _is_anothers_turn() -> bool:
    heard = Node.objects.filter(last_seen_at__gt=timezone.now() - GIVE_UP_AFTER)
    return heard.filter(upgrade_state=RUNNING).exists()


def _result_of(node: Node) -> str | None:
    """Return the problem that ended a node's upgrade, "" if there was none, or None until it has ended."""
    result = node.facts.get("upgraded")
    return result["problem"] if result and result["id"] == node.upgrade_id else None


def _end(node: Node, problem: str) -> None:
    _record(node, FAILED if problem else SUCCEEDED, problem)
    for other in Node.objects.filter(upgrade_state=WAITING) if problem else ():
        _record(other, CANCELLED, f"The upgrade of {node} failed first.")


def _record(node: Node, state: str, detail: str = "", by: User | None = None) -> None:
    node.upgrade_state, node.upgrade_detail = state, detail
    node.save(update_fields=["upgrade_id", "upgrade_state", "upgrade_detail"])
    node.note(f"Upgrade {state}{f': {detail}' if detail else ''}", by)
    invalidation.touch(node.pk)
