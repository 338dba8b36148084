"""Encrypting what the database holds, with a key that is kept apart from it."""

import base64
import hashlib

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings


def _fernet() -> Fernet:
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(settings.VAULT_KEY.encode()).digest()))


def seal(text: str) -> str:
    return _fernet().encrypt(text.encode()).decode()


def unseal(sealed: str) -> str | None:
    """Decrypt a value. Return None if it was encrypted with another key."""
    try:
        return _fernet().decrypt(sealed).decode()
    except InvalidToken:
        return None
