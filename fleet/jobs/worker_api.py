"""The routes that workers call. They are gpufleet's own protocol, so OpenAPI leaves them out."""

from typing import Any, TypeVar
from uuid import UUID

from django.conf import settings
from django.http import FileResponse, Http404, HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Router
from pydantic import BaseModel, ValidationError

from fleet.inventory import enrolment
from fleet.inventory.models import Node
from fleet.jobs import lifecycle, orders, sync
from fleet.jobs.models import Artifact, Launch
from fleet.web import files
from fleet.web.errors import Unauthorized, find
from gpufleet import __version__, schemas, wire
from gpufleet.errors import InvalidInput
from gpufleet.files import relative_parts
from gpufleet.spec import upload_digest

M = TypeVar("M", bound=wire.Message)
router = Router()
_INTERNAL: dict[str, Any] = {"auth": None, "include_in_schema": False}


def _secret(request: HttpRequest) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _node(request: HttpRequest) -> Node:
    return enrolment.node_of(_secret(request))


def _launch(request: HttpRequest, launch_id: UUID) -> Launch:
    """A node's credential reaches its own live launches, and nothing else."""
    node = _node(request)
    enrolment.check_machine(node, request.headers.get(wire.MACHINE_HEADER, ""))
    return find(node.launches.live(), "This node has no such launch.", pk=launch_id)


def _read(request: HttpRequest, model: type[M]) -> M:
    try:
        return model.model_validate_json(request.body)
    except ValidationError as error:
        raise InvalidInput.from_pydantic(error.errors()) from None


def _write(message: BaseModel) -> HttpResponse:
    return HttpResponse(message.model_dump_json(), content_type="application/json")


@router.post("/enrol", **_INTERNAL)
def enrol(request: HttpRequest) -> HttpResponse:
    if not _secret(request):
        raise Unauthorized("Send a join token as `Authorization: Bearer TOKEN`.")
    return _write(wire.Enrolled(name=enrolment.enrol(_secret(request), _read(request, wire.Enrolment)).name))


@router.get("/whoami", **_INTERNAL)
def whoami(request: HttpRequest) -> HttpResponse:
    name = _node(request).name
    return _write(
        schemas.Identity(username=name, admin=False, version=__version__, server_time=timezone.now())
    )


@router.post("/sync", **_INTERNAL)
def post_sync(request: HttpRequest) -> HttpResponse:
    machine = request.headers.get(wire.MACHINE_HEADER, "")[:200]
    return _write(sync.handle(_node(request), machine, _read(request, wire.Sync)))


@router.post("/launches/{launch_id}/claim", **_INTERNAL)
def claim(request: HttpRequest, launch_id: UUID) -> HttpResponse:
    launch = _launch(request, launch_id)
    lifecycle.claim(launch, _read(request, wire.Claim).nonce)
    return _write(orders.order_for(launch))


@router.post("/launches/{launch_id}/ready", **_INTERNAL)
def ready(request: HttpRequest, launch_id: UUID) -> HttpResponse:
    launch = _launch(request, launch_id)
    Launch.objects.filter(pk=launch.pk, ready=False).update(ready=True)
    parts = launch.attempt.launches.select_related("node")
    return _write(wire.Readiness(waiting_for=[part.node.name for part in parts if not part.ready]))


@router.get("/launches/{launch_id}/uploads/{digest}", **_INTERNAL)
def get_upload(request: HttpRequest, launch_id: UUID, digest: str) -> FileResponse:
    spec = _launch(request, launch_id).job.parsed
    if digest not in (upload_digest(spec.code), spec.adapter and upload_digest(spec.adapter.dataset)):
        raise Http404("This launch's job names no such upload.")
    return files.send_blob(digest, digest)


@router.get("/launches/{launch_id}/checkpoint/{path:path}", **_INTERNAL)
def get_checkpoint_file(request: HttpRequest, launch_id: UUID, path: str) -> FileResponse:
    launch = _launch(request, launch_id)
    file = find(
        orders.checkpoint_for(launch), f"The checkpoint has no {path}.", path=orders.stored_path(launch, path)
    )
    return files.send_blob(file.sha256, "checkpoint")


@router.put("/launches/{launch_id}/files/{area}/{path:path}", **_INTERNAL)
def put_file(request: HttpRequest, launch_id: UUID, area: wire.Area, path: str) -> HttpResponse:
    launch = _launch(request, launch_id)
    relative_parts(path)
    sha256, size = files.store_blob(files.body_blocks(request, settings.MAX_ARTIFACT_BYTES))
    Artifact.objects.update_or_create(
        launch=launch,
        area=area,
        path=orders.stored_path(launch, path),
        defaults={"sha256": sha256, "size_bytes": size},
    )
    return _write(wire.Message())
