"""Issuing and checking tokens. Only their hashes are stored."""

import hashlib
import secrets
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.http import HttpRequest
from django.urls import reverse
from django.utils import timezone

from fleet.accounts.models import Token, User
from fleet.core import sql
from gpufleet.connection import is_loopback

LOGIN_LINK_LIFE = timedelta(hours=24)
# The names of a link that a person makes for themselves, and of one that an admin makes to send.
OWN_LINK, SENT_LINK = "login link", "login link from an admin"
NOTE_USE_EVERY = timedelta(minutes=10)


def new_secret(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(24)}"


def digest_of(secret: str) -> str:
    """Hash a secret. A fast hash is enough, as the secrets are random."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def issue_token(user: User, name: str, expires_at: datetime | None = None, **limits: Any) -> str:
    secret = new_secret("gft")
    Token.objects.create(user=user, name=name, digest=digest_of(secret), expires_at=expires_at, **limits)
    return secret


def issue_login_link(user: User, name: str = OWN_LINK) -> str:
    """Return the path of a new one-time login link, which replaces the user's earlier ones."""
    secret = new_secret("gfl")
    user.tokens.filter(kind=Token.Kind.LOGIN_LINK).delete()
    expires_at, digest = timezone.now() + LOGIN_LINK_LIFE, digest_of(secret)
    user.tokens.create(kind=Token.Kind.LOGIN_LINK, name=name, digest=digest, expires_at=expires_at)
    return reverse("login-link", args=[secret])


def api_token(secret: str) -> Token | None:
    """Return the API token if it is valid, and note that it was used."""
    token, now = _valid(secret, Token.Kind.API), timezone.now()
    if token and (token.last_used_at is None or now > token.last_used_at + NOTE_USE_EVERY):
        Token.objects.filter(pk=token.pk).update(last_used_at=now)
    return token


def login_link(secret: str) -> Token | None:
    """Return the login link if it is valid."""
    return _valid(secret, Token.Kind.LOGIN_LINK)


def _valid(secret: str, kind: Token.Kind) -> Token | None:
    token = sql.first(Token, "user", digest=digest_of(secret), kind=kind)
    has_expired = token and token.expires_at and token.expires_at <= timezone.now()
    return token if token and token.user.is_active and not has_expired else None


def login_url(request: HttpRequest, user: User, name: str = OWN_LINK) -> str:
    """Issue a login link as a URL. A request over loopback gets the public URL, if one is set."""
    url = request.build_absolute_uri(path := issue_login_link(user, name))
    is_local = is_loopback(urlsplit(url).hostname or "")
    return settings.PUBLIC_URL + path if settings.PUBLIC_URL and is_local else url
