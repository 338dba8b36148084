"""The REST API's routers, and the mapping from exceptions to HTTP responses."""

import logging
from typing import Any

from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError
from django.http import Http404, HttpRequest, HttpResponse, JsonResponse
from django.views.decorators.csrf import csrf_exempt
from ninja import NinjaAPI
from ninja.errors import AuthenticationError, HttpError
from ninja.operation import Operation
from psycopg.errors import DiskFull

import gpufleet
from fleet.accounts.auth import PersonAuth
from fleet.accounts.models import User
from fleet.api import reports
from fleet.core import disk, symptoms
from fleet.core.errors import NotAllowed, Refusal
from fleet.workers import job_tokens, routes
from gpufleet.connection import API
from gpufleet.errors import InvalidInput, UserError
from gpufleet.tunnel.stream import TunnelError

log = logging.getLogger(__name__)
# Each module of routes, with the prefix of its operation ids. Generated clients depend on those ids.
_RESOURCES = {
    "jobs": "jobs_api",
    "job_actions": "jobs_steering_api",
    "job_results": "jobs_results_api",
    "live_files": "live_files",
    "uploads": "jobs_uploads_api",
    "sweeps": "jobs_sweeps_api",
    "adapters": "adapters_api",
    "services": "services",
    "sharing": "sharing",
    "nodes": "inventory_api",
    "diagnostics": "diagnostics",
    "datasets": "inventory_datasets_api",
    "secrets": "vault_api",
    "notifications": "notifications_api",
    "reports": "reports_api",
    "tokens": "accounts_api",
    "users": "accounts_people_api",
    "projects": "jobs_projects_api",
}


class Auth(PersonAuth):
    """Also accepts the token of a job that reads from the API."""

    def authenticate(self, request: HttpRequest, token: str) -> User | None:
        if not token.startswith(job_tokens.PREFIX):
            return super().authenticate(request, token)
        if owner := job_tokens.owner_for(token, f"{request.method} {request.path.removeprefix(API)}"):
            request.user = owner
        return owner


class Api(NinjaAPI):
    def get_openapi_operation_id(self, operation: Operation) -> str:
        view = operation.view_func
        return f"fleet_{_RESOURCES[view.__module__.removeprefix('fleet.api.')]}_{view.__name__}"

    def validation_error_from_error_contexts(self, error_contexts: list[Any]) -> Any:
        errors = []
        for context in error_contexts:
            # A body's errors start with the name of the view's argument, which means nothing to the sender.
            skip = 1 if context.model.__ninja_param_source__ == "body" else 0
            errors += [
                {**one, "loc": one["loc"][skip:]} for one in context.pydantic_validation_error.errors()
            ]
        found = InvalidInput.from_pydantic(errors).problems
        return InvalidInput(*((where or "body", what) for where, what in found))


# Swagger's page is off because it would load from a CDN; openapi.json works in any viewer.
api = Api(title="gpufleet", version=gpufleet.__version__, urls_namespace="api", auth=Auth(), docs_url=None)
# First, as routes are tried in order, and most requests are workers'.
api.add_router("/worker", routes.router)
for resource in _RESOURCES:
    api.add_router("", f"fleet.api.{resource}.router")


def _answer(status: int, detail: str, problems: tuple[tuple[str, str], ...] = ()) -> JsonResponse:
    errors = [{"field": field, "message": message} for field, message in problems]
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else {}
    return JsonResponse({"detail": detail, "errors": errors}, status=status, headers=headers)


def _on_error(request: HttpRequest, error: Any) -> HttpResponse:
    match error:
        case Refusal() | TunnelError():
            return _answer(error.status, str(error))
        case InvalidInput():
            return _answer(403 if isinstance(error, NotAllowed) else 422, str(error), error.problems)
        case UserError():
            return _answer(422, str(error))
        case AuthenticationError():
            return _answer(401, "Send a valid token as `Authorization: Bearer TOKEN`; make one at /account.")
        case HttpError() if error.status_code == 400:
            return _answer(400, f"body: is not valid JSON ({error.__cause__}); send one JSON object")
        case HttpError():
            return _answer(error.status_code, str(error))
        case PermissionDenied():
            return _answer(403, str(error))
        case Http404():
            return _answer(404, str(error))
        case OSError() if error.errno in disk.DISK_FULL:
            return _answer(507, f"{disk.explain(error)} Ask an admin to free some space, then try again.")
        case OperationalError() | InterfaceError():
            log.warning("The database did not take a request: %s", error)
            if isinstance(error.__cause__, DiskFull):
                symptoms.note("database-full")
            return _answer(503, "The server's database is away, or its disk is full. Try again in a moment.")
    raise error


for kind in (UserError, HttpError, PermissionDenied, Http404, OSError, OperationalError, InterfaceError):
    api.add_exception_handler(kind, _on_error)


@csrf_exempt
def no_such_route(request: HttpRequest, route: str) -> HttpResponse:
    return _answer(404, "No such route. Routes have no trailing slash; /api/v1/openapi.json lists them.")


@login_not_required
def metrics(request: HttpRequest) -> HttpResponse:
    """Serve the Prometheus metrics at /metrics, where Prometheus looks by default."""
    if not PersonAuth()(request):
        return _on_error(request, AuthenticationError())
    return reports.get_prometheus_metrics(request)
