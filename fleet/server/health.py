"""What a load balancer or a container engine asks. Neither route needs a token."""

import os

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import Error as DatabaseError
from django.http import HttpRequest, JsonResponse
from redis import RedisError

from fleet.core import leader_election
from fleet.inventory.models import Node
from fleet.messaging import redis_acl


@login_not_required
def healthz(request: HttpRequest) -> JsonResponse:
    """Report that the process answers. A restart would not bring a database back, so none is asked."""
    return JsonResponse({"status": "ok"})


@login_not_required
def readyz(request: HttpRequest) -> JsonResponse:
    """Report whether the server can take requests. A missing broker or planner only shows as degraded."""
    parts = {"database": True, "home": os.access(settings.HOME, os.W_OK), "planner": False}
    try:
        Node.objects.exists()
        parts["planner"] = leader_election.is_taken()
    except DatabaseError:
        parts["database"] = False
    try:
        parts["broker"] = not settings.REDIS_URL or bool(redis_acl.client().ping())
    except RedisError:
        parts["broker"] = False
    ready = parts["database"] and parts["home"]
    status = "ok" if all(parts.values()) else "degraded" if ready else "unavailable"
    return JsonResponse({"status": status, **parts}, status=200 if ready else 503)
