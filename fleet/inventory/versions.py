"""Telling which workers are older than the server."""

from packaging.version import InvalidVersion, Version

import gpufleet
from fleet.inventory.models import Node
from gpufleet import trainer_versions


def is_outdated(node: Node) -> bool:
    """Tell whether a node's worker is of an earlier release, or lacks the server's trainer."""
    if trainer_versions.reported_in(node.facts) < trainer_versions.CURRENT:
        return True
    try:
        return Version(node.facts.get("version", "")) < Version(gpufleet.__version__)
    except InvalidVersion:
        return False
