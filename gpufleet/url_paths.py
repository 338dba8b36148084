"""Putting a name into a route's path."""

from urllib.parse import quote

from gpufleet.errors import UserError


def segment(name: str) -> str:
    """Quote a name as one part of a URL's path, refusing one that would lead to another route."""
    if "/" in name or not name.strip("."):
        raise UserError(f"{name!r:.70} is no name. A name has letters or digits, and no slash.")
    return quote(name, safe="")
