"""How a worker becomes a node, and proves later that it is that node."""

from datetime import datetime, timedelta

from django.conf import settings
from django.db.models import F
from django.utils import timezone

from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.accounts.tokens import digest_of, new_secret
from fleet.core import sql
from fleet.core.errors import Forbidden, Refusal, Unauthorized
from fleet.core.locking import exclusive
from fleet.inventory import installer, invalidation
from fleet.inventory.models import JoinToken, Node
from gpufleet import schemas, wire

# By node: the machine that was refused, and the stamp of the last report before that.
_first_refused: dict[int, tuple[str, datetime | None]] = {}


def issue_join_token(by: User, uses: int = 1, life_s: float = 86400) -> schemas.JoinToken:
    secret, script_sha256 = new_secret("gfj"), installer.pinned_digest()
    expires_at = timezone.now() + timedelta(seconds=life_s)
    JoinToken.objects.create(digest=digest_of(secret), created_by=by, expires_at=expires_at, uses_left=uses)
    audit.record(by, f"Made a join token for {uses} node{'s' * (uses != 1)}")
    return schemas.JoinToken(
        token=secret, uses=uses, expires_at=expires_at, url=settings.PUBLIC_URL, script_sha256=script_sha256
    )


def usable_token(secret: str) -> JoinToken:
    valid = JoinToken.objects.filter(uses_left__gt=0, expires_at__gt=timezone.now())
    if not (token := valid.filter(digest=digest_of(secret)).first()):
        raise Unauthorized(
            'This join token is unknown, used up or expired. Get one on the "Add a node" page.'
        )
    return token


def check_protocol(protocol: int) -> None:
    if not wire.PROTOCOL - 1 <= protocol <= wire.PROTOCOL:
        behind = "server" if protocol > wire.PROTOCOL else "worker"
        raise Forbidden(
            f"This worker speaks protocol {protocol}, and the server {wire.PROTOCOL - 1} and "
            f"{wire.PROTOCOL}. Upgrade gpufleet on the {behind}."
        )


def enrol(join_secret: str, enrolment: wire.Enrolment, address: str = "") -> Node:
    """Enrol a worker. One that gives a declared, revoked or retired node's name takes over that row."""
    check_protocol(enrolment.protocol)
    digest = digest_of(enrolment.credential)
    with exclusive():
        if enrolled := Node.objects.filter(credential_digest=digest).first():
            return enrolled
        token = usable_token(join_secret)
        node = Node.objects.filter(name__iexact=enrolment.name).first() or Node(name=enrolment.name)
        if node.credential_digest:
            raise Refusal(
                f"A node named {node.name} has enrolled already. Give this worker another --name, "
                f"or revoke the old one first: gpufleet nodes revoke {node.name}"
            )
        JoinToken.objects.filter(pk=token.pk).update(uses_left=F("uses_left") - 1)
        was = "new" if not node.pk else "retired" if node.retired_at else "listed without a worker"
        node.credential_digest, node.machine, node.retired_at = digest, "", None
        node.save()
        node.note("Enrolled.")
        audit.record(
            token.created_by,
            f"Node {node}: Enrolled with {token} of {token.created_by}; it was {was}",
            address,
        )
        invalidation.touch(node.pk, plan=True)
    return node


def node_of(secret: str) -> Node:
    node = sql.first(Node, credential_digest=digest_of(secret))
    if node is None:
        raise Unauthorized(
            "The server does not know this node's credential: it was revoked, or the node was retired. "
            "Enrol again with --server and a new --token."
        )
    return node


def check_machine(node: Node, machine: str, may_take_over: bool = False) -> None:
    """Keep two copies of one worker home from both acting as the node.

    A rebooted host looks just like a copy, until the first one is either heard from again or goes offline.
    """
    if machine and (machine == node.machine or (may_take_over and not (node.machine and node.online))):
        return
    if not may_take_over:
        raise Refusal(f"Another worker acts as {node.name}.")
    if _first_refused.get(node.pk, ("",))[0] != machine:
        _first_refused[node.pk] = (machine, node.last_seen_at)
    if node.last_seen_at != _first_refused[node.pk][1]:
        raise Forbidden(
            f"Another worker is already running as {node.name}, and this home is a copy of its home. "
            "Delete the copy, then enrol with a new --name and --token."
        )
    raise Refusal(f"{node.name} was running elsewhere a moment ago; checking that this home is not a copy.")
