"""The routes that workers call. They are gpufleet's own protocol, so OpenAPI leaves them out."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any, Literal, TypeVar
from uuid import UUID

from django.conf import settings
from django.http import FileResponse, Http404, HttpRequest, HttpResponse
from django.utils import timezone
from ninja import Path, Query, Router
from pydantic import BaseModel, ValidationError

from fleet import lifecycle
from fleet.core import blobs, disk, resumable
from fleet.core.errors import TooLarge, Unauthorized
from fleet.inventory import enrolment, installer, wheels
from fleet.inventory.models import Node
from fleet.jobs.models import Launch
from fleet.jobs.models.launches import LIVE, with_jobs
from fleet.jobs.storage import artifacts, checkpoints
from fleet.lifecycle import deliveries
from fleet.messaging import redis_acl
from fleet.workers import launch_files, launch_spec, sync
from gpufleet import __version__, schemas, wire
from gpufleet.errors import InvalidInput
from gpufleet.files import relative_parts
from gpufleet.states import LaunchState

M = TypeVar("M", bound=wire.Message)
router = Router()
Area = Annotated[str, Path(pattern=wire.AREA_PATTERN)]
Saved = Annotated[str, Path(pattern=f"^({wire.WORKDIR}|draft-[0-9a-f]{{12}})$")]
_FILE = "/launches/{launch_id}/files/{area}/{path:path}"


def _secret(request: HttpRequest) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _authenticate(request: HttpRequest) -> Node:
    return enrolment.node_of(_secret(request))


_INTERNAL: dict[str, Any] = {"auth": _authenticate, "include_in_schema": False}


def _node(request: HttpRequest) -> Node:
    node: Node = request.auth  # type: ignore[attr-defined]
    return node


def _launch(request: HttpRequest, launch_id: UUID, may_have_ended: bool = False) -> Launch:
    """Find one of the node's own launches. Its credential reaches nothing else."""
    node = _node(request)
    enrolment.check_machine(node, request.headers.get(wire.MACHINE_HEADER, ""))
    launch = next(
        iter(with_jobs(pk=launch_id, node=node.pk, state=list(LaunchState) if may_have_ended else LIVE)), None
    )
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
    address = request.META.get("REMOTE_ADDR", "")
    node = enrolment.enrol(_secret(request), _read(request, wire.Enrolment), address)
    redis_acl.grant(node)
    return _write(wire.Enrolled(name=node.name))


@router.get("/install.py", auth=None, include_in_schema=False)
def get_installer(request: HttpRequest) -> HttpResponse:
    return HttpResponse(installer.script(), content_type="text/plain; charset=utf-8")


@router.get("/wheels/{project}", auth=None, include_in_schema=False)
def get_wheel(request: HttpRequest, project: Literal["gpufleet", "pip"]) -> HttpResponse:
    """Hand a wheel to a node, or to the holder of a join token, which this does not use up."""
    try:
        _authenticate(request)
    except Unauthorized:
        enrolment.usable_token(_secret(request))
    wheel = wheels.of_gpufleet() if project == "gpufleet" else wheels.of_pip()
    headers = {"Content-Disposition": f'attachment; filename="{wheel.file_name}"'}
    return HttpResponse(wheel.content, content_type="application/zip", headers=headers)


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


@router.post("/launches/{launch_id}/outcome", **_INTERNAL)
def gang_outcome(request: HttpRequest, launch_id: UUID) -> HttpResponse:
    """Tell a part that has exited 0 whether another has failed, so that its checkpoint is needed."""
    launch = _launch(request, launch_id)
    runs_on = launch.attempt.launches.holding().filter(abandoned=False).exclude(pk=launch.pk).exists()
    launch.attempt.refresh_from_db()
    return _write(wire.GangOutcome(failed=True if launch.attempt.reason else None if runs_on else False))


@router.get("/launches/{launch_id}/blobs/{sha256}", **_INTERNAL)
def get_blob(request: HttpRequest, launch_id: UUID, sha256: str) -> FileResponse:
    if not launch_files.may_fetch(_launch(request, launch_id), [sha256]):
        raise Http404("This launch's job needs no such file.")
    return blobs.send_blob(request, sha256, sha256)


@router.post("/launches/{launch_id}/blobs", **_INTERNAL)
def get_small_blobs(request: HttpRequest, launch_id: UUID) -> HttpResponse:
    launch, hashes = _launch(request, launch_id), _read(request, wire.Hashes).hashes
    if not launch_files.may_fetch(launch, hashes):
        raise Http404("This launch's job needs no such file.")
    paths = [blobs.blob_path(sha256) for sha256 in hashes]
    if sum(path.stat().st_size for path in paths) > 2 * wire.BATCH_BYTES:
        raise TooLarge("hashes: these files are too large for one answer; ask for fewer")
    return _write(wire.Contents(contents=[path.read_bytes() for path in paths]))


@contextmanager
def _sending(request: HttpRequest, launch_id: UUID) -> Iterator[Launch]:
    """Yield a launch that may send files. If there is no room, it is told to wait, or to keep them."""
    launch = _launch(request, launch_id, may_have_ended=str(launch_id) in _node(request).fetches)
    try:
        yield launch
    except OSError as error:
        if error.errno in disk.DISK_FULL and not deliveries.wait_for_room(launch, disk.explain(error)):
            raise TooLarge(disk.explain(error)) from None
        raise


@router.post("/launches/{launch_id}/manifests/{area}", **_INTERNAL)
def post_manifest(request: HttpRequest, launch_id: UUID, area: Area) -> HttpResponse:
    with _sending(request, launch_id) as launch:
        manifest = _read(request, wire.Manifest)
        missing = (
            [] if checkpoints.is_closed(launch, area) else artifacts.add_manifest(launch, area, manifest)
        )
    deliveries.found_room(launch)
    return _write(wire.Hashes(hashes=missing))


@router.get(_FILE, response=resumable.Received, **_INTERNAL)
def get_progress(
    request: HttpRequest, launch_id: UUID, area: str, path: str, whole: Query[resumable.Whole]
) -> resumable.Received:
    with _sending(request, launch_id) as launch:
        return resumable.progress(launch.pk.hex, whole, _has_sent(launch, whole), settings.MAX_ARTIFACT_BYTES)


@router.put(_FILE, **_INTERNAL)
def put_file(
    request: HttpRequest, launch_id: UUID, area: Area, path: str, rest: Query[resumable.Rest]
) -> HttpResponse:
    with _sending(request, launch_id) as launch:
        relative_parts(path)
        has_it = partial(_has_sent, launch, rest)
        with resumable.receiving(request, launch.pk.hex, rest, settings.MAX_ARTIFACT_BYTES, has_it):
            artifacts.add(launch, area, path, rest)
    return _write(wire.Message())


def _has_sent(launch: Launch, whole: resumable.Whole) -> bool:
    return artifacts.sizes_of(launch, [whole.sha256]).get(whole.sha256) == whole.size


@router.post("/launches/{launch_id}/checkpoints/{area}", **_INTERNAL)
def seal(request: HttpRequest, launch_id: UUID, area: Saved) -> HttpResponse:
    with _sending(request, launch_id) as launch:
        checkpoints.seal(launch, area, _read(request, wire.Seal))
    return _write(wire.Message())


@router.delete("/launches/{launch_id}/checkpoints/{area}", **_INTERNAL)
def discard_draft(request: HttpRequest, launch_id: UUID, area: Saved) -> HttpResponse:
    checkpoints.discard(_launch(request, launch_id), area)
    return _write(wire.Message())


@router.post("/launches/{launch_id}/fetched", **_INTERNAL)
def fetched(request: HttpRequest, launch_id: UUID) -> HttpResponse:
    deliveries.fetched(_launch(request, launch_id, may_have_ended=True), _read(request, wire.Fetched))
    return _write(wire.Message())
