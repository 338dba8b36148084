"""What the pages show of borrowed workstations."""

import math
import time
from datetime import UTC, datetime
from typing import Any

from django import template

from fleet.cluster import lending
from fleet.cluster.node_state import NodeView

register = template.Library()


@register.simple_tag
def lending_of(view: NodeView) -> dict[str, Any]:
    """Say whether a borrowed node is lent now, and when that changes."""
    now_s, until = time.time(), view.node.reclaimed_until
    loan = lending.loan_of(view, now_s)
    start_s, end_s = next((period for period in loan.hours if period[1] > now_s), (math.inf, math.inf))
    changes_s = end_s if start_s <= now_s else start_s
    return {
        "is_lent": start_s <= now_s,
        "changes_at": datetime.fromtimestamp(changes_s, UTC) if changes_s < math.inf else None,
        "taken_back": until and until.timestamp() > now_s,
        "claimed": [index for index, _ in loan.claimed],
    }
