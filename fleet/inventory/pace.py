"""How often workers report and pages refresh: less often in a large fleet, to bound the server's load."""

import time

from django.conf import settings

from fleet.inventory.models import Node

SYNCS_PER_S = 100
RECOUNT_S = 5
_counted = (0, float("-inf"))


def least_gap_s() -> float:
    """Between two reports of a node that has only new output or new readings."""
    global _counted
    if time.monotonic() > _counted[1] + RECOUNT_S:
        _counted = (
            Node.objects.filter(retired_at=None).exclude(credential_digest="").count(),
            time.monotonic(),
        )
    return min(_counted[0] / SYNCS_PER_S, float(settings.OFFLINE_AFTER_S) / 3)


def interval_s() -> float:
    return max(float(settings.SYNC_INTERVAL_S), least_gap_s())
