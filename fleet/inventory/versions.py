"""Telling which workers are older than the server."""

from packaging.version import InvalidVersion, Version

import gpufleet
from fleet.inventory import wheels
from fleet.inventory.models import Node
from gpufleet import trainer_versions


def is_outdated(node: Node) -> bool:
    """Tell whether a node's worker is of an earlier release, or lacks the server's trainer.

    One that a server installed is behind unless it has this server's very code.
    """
    if build := node.facts.get("build"):
        return bool(build != wheels.of_gpufleet().build)
    if trainer_versions.reported_in(node.facts) < trainer_versions.CURRENT:
        return True
    try:
        return Version(node.facts.get("version", "")) < Version(gpufleet.__version__)
    except InvalidVersion:
        return False
