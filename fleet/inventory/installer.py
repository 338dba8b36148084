"""The script that installs a worker, as this server hands it out."""

import hashlib
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from django.conf import settings

from fleet.core.errors import Refusal


def script() -> bytes:
    text = Path(__file__).with_name("bootstrap.py").read_text()
    return text.replace('CERTIFICATE = ""', f"CERTIFICATE = {_certificate()!r}").encode()


def pinned_digest() -> str:
    """Return the script's SHA-256 if it carries the certificate, so that a host can't check it by TLS."""
    return hashlib.sha256(script()).hexdigest() if _certificate() else ""


def _certificate() -> str:
    """Return what hosts are to trust: the file that is set for them, or the server's own if self-signed."""
    if not (path := settings.NODE_CA_CERT or settings.TLS_CERT):
        return ""
    try:
        # Parsing leaves out a private key that shares the file.
        chain = x509.load_pem_x509_certificates(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise Refusal(f"The certificate {path} can't be read ({error}). See GPUFLEET_NODE_CA_CERT.") from None
    if not settings.NODE_CA_CERT and chain[0].issuer != chain[0].subject:
        return ""
    return "".join(one.public_bytes(Encoding.PEM).decode() for one in chain)
