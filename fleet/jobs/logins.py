"""Each node's own Redis login, which can take messages from its queue and do nothing else.

Redis forgets its users when it restarts, so the planner's process keeps putting them back.
"""

import hashlib
from functools import cache
from urllib.parse import urlsplit

import redis
from django.conf import settings
from django.utils.crypto import salted_hmac

from fleet.inventory.models import Node
from gpufleet import wire

MOST_WAITING = 1000
_RIGHTS = ("resetchannels", "+brpop", "+llen", "+ping", "+select", "+client|setinfo")


def url_for(node: Node) -> str | None:
    """None if the node is to take its messages from the server."""
    if not (settings.NODE_REDIS_URL and node.credential_digest):
        return None
    address = urlsplit(settings.NODE_REDIS_URL)
    login = f"{_user(node.pk)}:{_password(node.credential_digest)}"
    return address._replace(netloc=f"{login}@{address.netloc.rpartition('@')[2]}").geturl()


def _user(node_id: int | str) -> str:
    """Users are shared by all of a Redis's databases, and so by other fleets."""
    return f"gpufleet-{settings.HOME_ID}-{node_id}"


def _password(credential_digest: str) -> str:
    return salted_hmac("broker", credential_digest, algorithm="sha256").hexdigest()


@cache
def client() -> redis.Redis:
    return redis.Redis.from_url(
        settings.REDIS_URL, socket_timeout=5, socket_connect_timeout=5, decode_responses=True
    )


def keep() -> None:
    """Make Redis's users match the enrolled nodes. Deleting one also closes its connections."""
    enrolled = Node.objects.exclude(credential_digest="").values_list("pk", "credential_digest")
    wanted = {_user(pk): (pk, _password(digest)) for pk, digest in enrolled if settings.NODE_REDIS_URL}
    rules = {line.split()[1]: line for line in client().acl_list() if line.split()[1].startswith(_user(""))}
    hashes = {user: hashlib.sha256(password.encode()).hexdigest() for user, (_, password) in wanted.items()}
    right = {user for user, line in rules.items() if user in hashes and f"#{hashes[user]}" in line}
    batch = client().pipeline(transaction=False)
    for user in rules.keys() - right:
        batch.execute_command("ACL DELUSER", user)
    for user in wanted.keys() - right:
        queue = wire.queue_name(wanted[user][0])
        batch.execute_command("ACL SETUSER", user, "reset", "on", f"#{hashes[user]}", f"~{queue}", *_RIGHTS)
    batch.execute()


def trim_queues() -> None:
    """Nobody empties the queue of a node that can't reach Redis."""
    batch = client().pipeline(transaction=False)
    for pk in Node.objects.values_list("pk", flat=True):
        batch.ltrim(wire.queue_name(pk), 0, MOST_WAITING - 1)
    batch.execute()
