"""Keeping secrets out of a log, however the job's writes cut them up."""

import base64
import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

MASK = b"***"
# A shorter line of a secret, such as a lone brace, would mask ordinary output.
LEAST_LINE = 8


def forms_of(secret: str) -> set[bytes]:
    """Return a secret as it is, line by line, and as Python, JSON, URLs and base64 write it."""
    texts = {secret, secret.strip(), repr(secret)[1:-1], json.dumps(secret)[1:-1], quote(secret, safe="")}
    texts |= {quote(secret), quote_plus(secret)}
    texts |= {line.strip() for line in secret.splitlines() if len(line.strip()) >= LEAST_LINE}
    return {text.encode() for text in texts if text} | {base64.b64encode(secret.encode()).rstrip(b"=")}


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._forms = sorted({form for secret in secrets for form in forms_of(secret)}, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms)))
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """Return what is safe to write now, masked. Hold back an ending that may be the start of a secret."""
        if not self._forms:
            return data
        data, parts, at = self._held + data, [], 0
        open_from = self._open_from(data, 0)
        for found in self._pattern.finditer(data):
            if found.start() >= open_from:
                break
            parts += [data[at : found.start()], MASK]
            at = found.end()
            if at > open_from:
                open_from = self._open_from(data, at)
        self._held = data[open_from:]
        return b"".join([*parts, data[at:open_from]])

    def finish(self) -> bytes:
        held, self._held = self._held, b""
        return self._pattern.sub(MASK, held) if held else b""

    def _open_from(self, data: bytes, start: int) -> int:
        """Find the first place from which the rest of `data` is an unfinished secret."""
        first = len(data)
        for form in self._forms:
            at = data.find(form[:1], max(start, len(data) - len(form) + 1), first)
            while at >= 0 and not form.startswith(data[at:]):
                at = data.find(form[:1], at + 1, first)
            first = first if at < 0 else at
        return first
