"""What a load balancer or a container engine asks. Neither route needs a token."""

import os

from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import Error as DatabaseError
from django.http import HttpRequest, JsonResponse
from redis import RedisError

from fleet.cluster import alerts
from fleet.core import leader_election, symptoms
from fleet.messaging import redis_acl
from fleet.server import thread_pools


@login_not_required
def healthz(request: HttpRequest) -> JsonResponse:
    """Report that the process answers. A restart would not bring a database back, so none is asked."""
    return JsonResponse({"status": "ok"})


@login_not_required
def readyz(request: HttpRequest) -> JsonResponse:
    """Report whether the server can take requests. No broker, planner or disk only shows as degraded."""
    parts = {"database": True, "home": os.access(settings.HOME, os.W_OK), "planner": False}
    parts["threads"] = not (thread_pools.is_stuck() or symptoms.is_present("threads-stuck"))
    try:
        parts["disk"] = not any(concern.serious for concern in alerts.of_storage())
        parts["planner"] = leader_election.is_taken()
    except DatabaseError:
        parts["database"] = False
    try:
        parts["broker"] = not settings.REDIS_URL or bool(redis_acl.client().ping())
    except RedisError:
        parts["broker"] = False
    ready = parts["database"] and parts["home"] and not thread_pools.is_stuck()
    status = "ok" if all(parts.values()) else "degraded" if ready else "unavailable"
    return JsonResponse({"status": status, **parts}, status=200 if ready else 503)
