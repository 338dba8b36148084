"""/openai/v1: OpenAI's API over the served adapters. A request goes to its model's server, as it is."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from channels.db import database_sync_to_async
from django.contrib.auth.decorators import login_not_required
from django.core.exceptions import PermissionDenied
from django.db import InterfaceError, OperationalError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.urls import path, re_path
from django.views.decorators.csrf import csrf_exempt

from fleet.accounts.auth import PersonAuth, person
from fleet.accounts.models import User
from fleet.adapters import serving
from fleet.adapters.models import Adapter, ModelServer
from fleet.core import handover
from fleet.core.body_limits import Receive, Scope, Send, answer_json, until_gone
from fleet.jobs.models import Launch
from fleet.services import addresses
from fleet.tunnel import access, job_http, meeting
from fleet.tunnel.sessions import DATABASE_AWAY
from gpufleet.errors import UserError
from gpufleet.service_spec import ADAPTER_HEADER
from gpufleet.tunnel.stream import TunnelError, first_of

# OpenAI's clients and the shipped nginx file give up after ten minutes.
START_WITHIN_S = 540
LOOK_EVERY_S = 0.3
_ANSWER_TYPES = (b"application/json", b"text/event-stream")


class Problem(Exception):
    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status, self.body = (
            status,
            {"error": {"message": message, "type": kind, "param": None, "code": code}},
        )


@dataclass(frozen=True)
class Model:
    name: str
    server: ModelServer
    adapter: Adapter | None
    is_listed: bool = True

    def shown(self) -> dict[str, Any]:
        made_at = self.adapter.created_at if self.adapter else self.server.job.submitted_at
        owner = self.server.job.owner.username
        return {"id": self.name, "object": "model", "created": int(made_at.timestamp()), "owned_by": owner}


def _models(user: User) -> Iterator[Model]:
    """Yield every name that the person can ask for."""
    for server in serving.in_service().prefetch_related("adapters__job__project"):
        if addresses.is_usable_by(server.job, user):
            for adapter in (one for one in server.adapters.all() if one.job.is_open_to(user)):
                tags = (tag for tag in adapter.tags if not re.fullmatch(r"adapter-[0-9]+", tag))
                yield from (Model(name, server, adapter) for name in (f"adapter-{adapter.pk}", *tags))
            yield Model(base := server.job.spec["model_server"]["base_model"], server, None)
            yield Model(base.rstrip("/").rpartition("/")[2], server, None, is_listed=False)


def _model_named(name: str, user: User) -> Model:
    every = list(_models(user))
    found = [one for one in every if one.name.lower() == name.lower()]
    # An admin can reach everyone's, and means their own.
    found = [one for one in found if one.server.job.owner_id == user.pk] or found
    if len(meant := {f"adapter-{one.adapter.pk}" if one.adapter else "a base" for one in found}) > 1:
        raise Problem(400, f"{name} may mean {' or '.join(sorted(meant))}. Name one, or move the tag.")
    if not found:
        names = ", ".join(list(dict.fromkeys(one.name for one in every if one.is_listed))[:20]) or "none"
        remedy = f"`gpufleet adapters serve ID` serves an adapter. You can use: {names}."
        raise Problem(404, f"No model {name!r:.100} is served for you. {remedy}", "model_not_found")
    return max(found, key=lambda one: one.server.job.active)


def _route(method: str) -> Callable[[Callable[..., HttpResponse]], Callable[..., HttpResponse]]:
    """Check a view's method and token, and word its errors as OpenAI does."""

    def decorate(view: Callable[..., HttpResponse]) -> Callable[..., HttpResponse]:
        @wraps(view)
        def checked(request: HttpRequest, **parts: str) -> HttpResponse:
            try:
                try:
                    if not PersonAuth()(request):
                        raise Problem(
                            401,
                            "Give a gpufleet token as the API key; make one at /account.",
                            "invalid_api_key",
                        )
                except PermissionDenied as refusal:
                    raise Problem(403, str(refusal)) from None
                if method not in ("", request.method):
                    raise Problem(405, f"This route takes {method}.")
                return view(request, **parts)
            except Problem as problem:
                return JsonResponse(problem.body, status=problem.status)

        return login_not_required(csrf_exempt(checked))

    return decorate


@_route("GET")
def list_models(request: HttpRequest) -> HttpResponse:
    by_name = {one.name: one.shown() for one in _models(person(request)) if one.is_listed}
    return JsonResponse({"object": "list", "data": list(by_name.values())})


@_route("GET")
def get_model(request: HttpRequest, model: str) -> HttpResponse:
    return JsonResponse(_model_named(model, person(request)).shown())


@_route("POST")
def complete(request: HttpRequest) -> HttpResponse:
    try:
        name = json.loads(request.body)["model"]
    except (ValueError, KeyError, TypeError, RecursionError):
        name = None
    if not isinstance(name, str):
        raise Problem(400, 'The body must be a JSON object with a model, such as "adapter-12".')
    model = _model_named(name, person(request))
    used = f"Used the model server of {model.server.job.owner} for {model.name}"
    access.record({"client": [request.META.get("REMOTE_ADDR", "")]}, person(request), used, repeats=True)
    return handover.to(request, partial(_answer, model, person(request), request.body))


@_route("")
def no_such_route(request: HttpRequest) -> HttpResponse:
    raise Problem(404, "No such route. There are /models, /chat/completions and /completions.")


def _ready_launch(server_id: int, user: User) -> Launch | str:
    """Return the model server's launch, or else what it waits for."""
    job = serving.current_job(server_id, user)
    try:
        launch = access.running_launch(job)
    except TunnelError as error:
        return f"It is job {job.pk}. {job.wait.get('summary') or error}"
    return launch if addresses.is_ready(launch) else f"Job {job.pk} is still loading the model."


_looks: dict[int, asyncio.Task[Launch | str]] = {}


async def _look(server_id: int, user: User) -> Launch | str:
    """Do as `_ready_launch`, once for all the requests that wait for the server. A miss takes a moment."""

    async def look() -> Launch | str:
        try:
            if isinstance(found := await database_sync_to_async(_ready_launch)(server_id, user), str):
                await asyncio.sleep(LOOK_EVERY_S)
            return found  # type: ignore[no-any-return]
        finally:
            del _looks[server_id]

    if server_id not in _looks:
        _looks[server_id] = asyncio.create_task(look())
    return await asyncio.shield(_looks[server_id])


async def _answer(model: Model, user: User, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
    has_begun = False

    async def ask(launch: Launch) -> None:
        nonlocal has_begun
        fields = {"host": "job", "authorization": f"Bearer {job_http.key_of(launch)}"}
        fields |= {"content-type": "application/json", "content-length": str(len(body))}
        fields |= {ADAPTER_HEADER: str(model.adapter.pk)} if model.adapter else {}
        target, sent = (
            scope["path"].removeprefix("/openai"),
            [(k.encode(), v.encode()) for k, v in fields.items()],
        )
        async with job_http.request(launch, "POST", target.encode(), sent, body) as response:
            # This is the dashboard's origin, and a job may answer anything.
            given = {name.lower(): value for name, value in response.headers}.get(b"content-type", b"")
            kind = next((one for one in _ANSWER_TYPES if given.startswith(one)), _ANSWER_TYPES[0])
            has_begun = True
            await job_http.pass_on(
                response, [(b"content-type", kind), (b"x-content-type-options", b"nosniff")], send
            )

    async def ask_once_ready() -> None:
        deadline_s, failures = time.monotonic() + START_WITHIN_S, 0
        while True:
            if isinstance(found := await _look(model.server.pk, user), Launch):
                try:
                    return await ask(found)
                except TunnelError:  # It may just be ending, and then the next one answers.
                    if (failures := failures + 1) > 4:
                        raise
                    await asyncio.sleep(failures)
            elif time.monotonic() > deadline_s:
                raise TunnelError(f"The model server is not ready yet; try again later. {found}", 503)

    grant = access.Grant(access.Credential.of(scope), model.server.job_id, addresses.may_use)
    try:
        with meeting.counted(user.pk):
            await access.while_granted(grant, first_of(ask_once_ready(), until_gone(receive)))
    except (UserError, OperationalError, InterfaceError) as error:
        if not has_begun:
            status = error.status if isinstance(error, TunnelError) else 503
            await answer_json(
                send,
                status,
                Problem(status, str(error) if isinstance(error, UserError) else DATABASE_AWAY).body,
            )


urlpatterns = [
    path("models", list_models),
    path("models/<path:model>", get_model),
    path("chat/completions", complete),
    path("completions", complete),
    re_path("", no_such_route),
]
