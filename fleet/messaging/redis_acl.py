"""Each node's own Redis login, which can take messages from its queue and do nothing else.

Redis forgets its users when it restarts, so the planner's process keeps putting them back.
"""

import contextlib
import hashlib
from functools import cache, lru_cache
from typing import Any
from urllib.parse import urlsplit

import redis
from django.conf import settings
from django.utils.crypto import salted_hmac

from fleet.inventory.models import Node
from gpufleet import wire

MOST_WAITING = 1000
_RIGHTS = ("resetchannels", "+brpop", "+llen", "+ping", "+select")


def url_for(node: Node) -> str | None:
    """Return the node's own Redis URL, or None if it is to take its messages from the server."""
    if not (settings.NODE_REDIS_URL and node.credential_digest):
        return None
    address = urlsplit(settings.NODE_REDIS_URL)
    login = f"{_user(node.pk)}:{_password(node.credential_digest)}"
    return address._replace(netloc=f"{login}@{address.netloc.rpartition('@')[2]}").geturl()


def _user(node_id: int | str) -> str:
    """Name a node's Redis user. Users are shared by all of a Redis's databases, and so by other fleets."""
    return f"gpufleet-{settings.HOME_ID}-{node_id}"


def _password(credential_digest: str) -> str:
    return salted_hmac("broker", credential_digest, algorithm="sha256").hexdigest()


@cache
def client() -> Any:
    return redis.Redis.from_url(
        settings.REDIS_URL, socket_timeout=5, socket_connect_timeout=5, decode_responses=True
    )


def grant(node: Node) -> None:
    """Make a new node's login at once, for its first try. If Redis is away, `keep` does it later."""
    if settings.NODE_REDIS_URL:
        with contextlib.suppress(redis.RedisError):
            _set_user(client(), node.pk, node.credential_digest)


def keep() -> None:
    """Make Redis's users match the enrolled nodes. Deleting one also closes its connections."""
    rules = {line.split()[1]: line for line in client().acl_list() if line.split()[1].startswith(_user(""))}
    enrolled = Node.objects.exclude(credential_digest="").values_list("pk", "credential_digest")
    wanted = {_user(pk): (pk, digest) for pk, digest in enrolled if settings.NODE_REDIS_URL}
    right = {user for user, line in rules.items() if user in wanted and _hashed(wanted[user][1]) in line}
    batch = client().pipeline(transaction=False)
    for user in rules.keys() - right:
        batch.execute_command("ACL DELUSER", user)
    for user in wanted.keys() - right:
        _set_user(batch, *wanted[user])
    batch.execute()


@lru_cache(maxsize=10_000)
def _hashed(credential_digest: str) -> str:
    return "#" + hashlib.sha256(_password(credential_digest).encode()).hexdigest()


def _set_user(through: Any, node_id: int, credential_digest: str) -> None:
    rules = ("reset", "on", _hashed(credential_digest), f"~{wire.queue_name(node_id)}", *_RIGHTS)
    through.execute_command("ACL SETUSER", _user(node_id), *rules)


def trim_queues() -> None:
    """Cap each queue's length, as nobody empties that of a node that can't reach Redis."""
    batch = client().pipeline(transaction=False)
    for pk in Node.objects.values_list("pk", flat=True):
        batch.ltrim(wire.queue_name(pk), 0, MOST_WAITING - 1)
    batch.execute()
