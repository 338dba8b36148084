"""The routes that upload code and data sets, whole or resumably."""

from functools import partial
from typing import Annotated

from django.conf import settings
from django.http import HttpRequest
from ninja import Field, Query, Router, Schema, Status

from fleet.accounts.auth import member, person
from fleet.core import blobs, disk, resumable
from fleet.core.locking import exclusive
from fleet.core.pagination import responses
from fleet.jobs.models import Upload
from gpufleet import packing, schemas
from gpufleet.errors import InvalidInput
from gpufleet.fields import Strict, Text
from gpufleet.spec import UPLOAD_PREFIX

router = Router(tags=["uploads"])


class Listing(Strict):
    sizes: dict[Text, Annotated[int, Field(ge=0)]] = Field(
        max_length=100_000, description="Each file's bytes, by its path in the folder."
    )
    ignore_files: dict[Text, Annotated[Text, Field(max_length=100_000)]] = Field(
        {}, description="The text of each .gitignore and .gpufleetignore."
    )


class Selection(Schema):
    paths: list[str]


@router.post("/uploads/selection", response=responses(Selection))
def select_code(request: HttpRequest, body: Listing) -> Selection:
    """Which files of a folder belong in its archive. 422 if it is too large."""
    member(request)
    return Selection(paths=packing.select(body.sizes, body.ignore_files))


@router.post("/uploads", response=responses(schemas.Upload, 201), openapi_extra={"requestBody": blobs.BINARY})
def upload(request: HttpRequest) -> Status[schemas.Upload]:
    """The body is the file: a tar archive of code, or a data set. A form with one file works too."""
    member(request)
    if request.content_type == "multipart/form-data":
        disk.check_room(blobs.body_length(request, settings.MAX_UPLOAD_BYTES))
        if len(request.FILES) != 1:
            raise InvalidInput(("body", "must hold exactly one file; or send the file itself as the body"))
        blocks = request.FILES.getlist(next(iter(request.FILES)))[0].chunks()
    else:
        blocks = blobs.body_blocks(request, settings.MAX_UPLOAD_BYTES)
    with blobs.received(blocks) as (path, sha256, size), blobs.nothing_deleted():
        blobs.keep(path, sha256)
        return Status(201, _register_upload(request, sha256, size))


@router.get("/uploads/resumable", response=responses(resumable.Received))
def get_upload_progress(request: HttpRequest, whole: Query[resumable.Whole]) -> resumable.Received:
    """How much of this file the server has from you."""
    has_it = _has_uploaded(request, whole) and blobs.blob_path(whole.sha256).exists()
    return resumable.progress(f"user-{person(request).pk}", whole, has_it, settings.MAX_UPLOAD_BYTES)


@router.put(
    "/uploads/resumable", response=responses(schemas.Upload, 201), openapi_extra={"requestBody": blobs.BINARY}
)
def resume_upload(request: HttpRequest, rest: Query[resumable.Rest]) -> Status[schemas.Upload]:
    """The body is the file from `offset` on. What arrives before a break is kept for a day."""
    sender, has_it = f"user-{member(request).pk}", partial(_has_uploaded, request, rest)
    with resumable.receiving(request, sender, rest, settings.MAX_UPLOAD_BYTES, has_it):
        return Status(201, _register_upload(request, rest.sha256, rest.size))


def _has_uploaded(request: HttpRequest, whole: resumable.Whole) -> bool:
    return Upload.objects.filter(pk=whole.sha256, size_bytes=whole.size, uploaders=person(request)).exists()


def _register_upload(request: HttpRequest, sha256: str, size: int) -> schemas.Upload:
    with exclusive():
        Upload.register(sha256, size, person(request))
    return schemas.Upload(ref=UPLOAD_PREFIX + sha256, sha256=sha256, size_bytes=size)
