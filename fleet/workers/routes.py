"""The routes that workers call. They are gpufleet's own protocol, so OpenAPI leaves them out."""

from typing import Annotated, Any, TypeVar
from uuid import UUID

from django.conf import settings
from django.http import FileResponse, Http404, HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Path, Query, Router
from pydantic import BaseModel, ValidationError

from fleet import lifecycle
from fleet.core import blobs, resumable
from fleet.core.errors import Unauthorized
from fleet.inventory import enrolment
from fleet.inventory.models import Node
from fleet.jobs.models import Launch
from fleet.jobs.models.launches import LIVE, with_jobs
from fleet.jobs.storage import artifacts
from fleet.messaging import redis_acl
from fleet.workers import launch_spec, sync
from gpufleet import __version__, schemas, wire
from gpufleet.errors import InvalidInput
from gpufleet.files import relative_parts

M = TypeVar("M", bound=wire.Message)
router = Router()
Area = Annotated[str, Path(pattern=wire.AREA_PATTERN)]
_FILE = "/launches/{launch_id}/files/{area}/{path:path}"


def _secret(request: HttpRequest) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _authenticate(request: HttpRequest) -> Node:
    return enrolment.node_of(_secret(request))


_INTERNAL: dict[str, Any] = {"auth": _authenticate, "include_in_schema": False}


def _node(request: HttpRequest) -> Node:
    node: Node = request.auth  # type: ignore[attr-defined]
    return node


def _launch(request: HttpRequest, launch_id: UUID) -> Launch:
    """A node's credential reaches its own live launches, and nothing else."""
    node = _node(request)
    enrolment.check_machine(node, request.headers.get(wire.MACHINE_HEADER, ""))
    launch = next(iter(with_jobs(pk=launch_id, node=node.pk, state=LIVE)), None)
    if launch is None:
        raise Http404("This node has no such launch.")
    launch.node = node
    return launch


def _read(request: HttpRequest, model: type[M]) -> M:
    try:
        return model.model_validate_json(request.body)
    except ValidationError as error:
        raise InvalidInput.from_pydantic(error.errors()) from None


def _write(message: BaseModel) -> HttpResponse:
    return HttpResponse(message.model_dump_json(), content_type="application/json")


@router.post("/enrol", auth=None, include_in_schema=False)
def enrol(request: HttpRequest) -> HttpResponse:
    if not _secret(request):
        raise Unauthorized("Send a join token as `Authorization: Bearer TOKEN`.")
    node = enrolment.enrol(_secret(request), _read(request, wire.Enrolment))
    redis_acl.grant(node)
    return _write(wire.Enrolled(name=node.name))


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
    return _write(launch_spec.order_for(launch))


@router.post("/launches/{launch_id}/ready", **_INTERNAL)
def ready(request: HttpRequest, launch_id: UUID) -> HttpResponse:
    launch = _launch(request, launch_id)
    Launch.objects.filter(pk=launch.pk, ready=False).update(ready=True)
    parts = launch.attempt.launches.filter(rank__lt=launch.attempt.request["nodes"]).select_related("node")
    return _write(wire.Readiness(waiting_for=[part.node.name for part in parts if not part.ready]))


@router.get("/launches/{launch_id}/blobs/{sha256}", **_INTERNAL)
def get_blob(request: HttpRequest, launch_id: UUID, sha256: str) -> FileResponse:
    if not launch_spec.may_fetch(_launch(request, launch_id), sha256):
        raise Http404("This launch's job needs no such file.")
    return blobs.send_blob(request, sha256, sha256)


@router.get(_FILE, response=resumable.Received, **_INTERNAL)
def get_progress(
    request: HttpRequest, launch_id: UUID, area: str, path: str, whole: Query[resumable.Whole]
) -> resumable.Received:
    launch = _launch(request, launch_id)
    return resumable.received(launch.pk.hex, whole, _has_sent(launch, whole))


@router.put(_FILE, **_INTERNAL)
def put_file(
    request: HttpRequest, launch_id: UUID, area: Area, path: str, rest: Query[resumable.Rest]
) -> HttpResponse:
    launch = _launch(request, launch_id)
    relative_parts(path)
    arrived = None
    if not (rest.offset == rest.size and _has_sent(launch, rest)):
        arrived = resumable.receive(request, launch.pk.hex, rest, settings.MAX_ARTIFACT_BYTES)
    artifacts.add(launch, area, path, rest, arrived)
    return _write(wire.Message())


def _has_sent(launch: Launch, whole: resumable.Whole) -> bool:
    return launch.artifacts.filter(sha256=whole.sha256, size_bytes=whole.size).exists()


@router.post("/launches/{launch_id}/checkpoints/draft-{draft}", **_INTERNAL)
def seal_checkpoint(request: HttpRequest, launch_id: UUID, draft: str) -> HttpResponse:
    artifacts.seal(_launch(request, launch_id), f"draft-{draft}")
    return _write(wire.Message())
