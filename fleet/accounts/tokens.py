"""Issuing and checking tokens. Only their hashes are stored."""

import hashlib
import secrets
from datetime import datetime, timedelta

from django.db.models import Q, QuerySet
from django.urls import reverse
from django.utils import timezone

from fleet.accounts.models import Token, User

LOGIN_LINK_LIFE = timedelta(hours=24)
NOTE_USE_EVERY = timedelta(minutes=10)


def new_secret(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def digest_of(secret: str) -> str:
    """A fast hash is enough: the secrets are random, so there is nothing to guess."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue_token(user: User, name: str, expires_at: datetime | None = None) -> str:
    secret = new_secret("gft")
    Token.objects.create(user=user, name=name, digest=digest_of(secret), expires_at=expires_at)
    return secret


def issue_login_link(user: User) -> str:
    """The link's path. It works once, and replaces the person's earlier links."""
    secret = new_secret("gfl")
    user.tokens.filter(kind=Token.Kind.LOGIN_LINK).delete()
    user.tokens.create(
        kind=Token.Kind.LOGIN_LINK,
        name="login link",
        digest=digest_of(secret),
        expires_at=timezone.now() + LOGIN_LINK_LIFE,
    )
    return reverse("login-link", args=[secret])


def user_of(secret: str) -> User | None:
    token, now = _valid(secret, Token.Kind.API).first(), timezone.now()
    if token and (token.last_used_at is None or now > token.last_used_at + NOTE_USE_EVERY):
        Token.objects.filter(pk=token.pk).update(last_used_at=now)
    return token.user if token else None


def spend_login_link(secret: str) -> User | None:
    token = _valid(secret, Token.Kind.LOGIN_LINK).first()
    return token.user if token and Token.objects.filter(pk=token.pk).delete()[0] else None


def _valid(secret: str, kind: Token.Kind) -> QuerySet[Token]:
    unexpired = Q(expires_at=None) | Q(expires_at__gt=timezone.now())
    return Token.objects.filter(
        unexpired, digest=digest_of(secret), kind=kind, user__is_active=True
    ).select_related("user")
