"""Reports that wait for a busy server. Their nodes have not been silent, and must not look it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.utils import timezone

from fleet.accounts.tokens import digest_of
from fleet.core import locking, sql
from fleet.inventory.models import Node

LATE_S = 1.0
_waiting: dict[object, tuple[float, str, str]] = {}


@contextmanager
def noted(credential: str, machine: str) -> Iterator[None]:
    """From a report's arrival until its answer."""
    _waiting[key := object()] = time.monotonic(), credential, machine
    try:
        yield
    finally:
        del _waiting[key]


def vouch() -> None:
    late_s = time.monotonic() - LATE_S
    late = {digest_of(secret): machine for at_s, secret, machine in _waiting.copy().values() if at_s < late_s}
    nodes = sql.values(Node, "pk", "credential_digest", "machine", credential_digest=list(late))
    for pk, digest, machine in nodes:
        if machine == late[digest]:
            with locking.for_one_row():
                sql.jot(Node, {"pk": pk, "online": True}, last_seen_at=timezone.now())
