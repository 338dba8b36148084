"""The routes for trained adapters."""

import json
from collections.abc import Callable
from typing import Annotated, Any

from django.db.models import QuerySet, TextField
from django.db.models.functions import Cast
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.text import slugify
from ninja import Header, Query, Router, Status
from pydantic import Field

from fleet.accounts import audit
from fleet.accounts.auth import person
from fleet.accounts.models import User
from fleet.adapters import actions, registry
from fleet.adapters.models import Adapter
from fleet.api import lookup
from fleet.api.jobs import Once
from fleet.core import changes, notify, zips
from fleet.core.errors import find
from fleet.core.pagination import Paging, answers_with, responses
from fleet.jobs.models import Job
from fleet.serializers import from_row, job_serializer
from gpufleet import schemas, trainer_versions
from gpufleet.fields import Count, Slug, Strict, Text
from gpufleet.spec import JobSpec

router = Router(tags=["adapters"])
_NEW_JOB = responses(schemas.Job, 201)


class AdapterFilter(Paging):
    tag: Slug | None = None


class Tags(Strict):
    tags: list[Slug] = Field(max_length=20)


class Prompt(Strict):
    prompt: Annotated[Text, Field(min_length=1, max_length=20_000)]
    max_new_tokens: Count = Field(128, ge=1, le=4096)


class Changes(Strict):
    adapter: dict[str, Any] = Field({}, description="Settings to change, such as steps, lr or dataset.")
    file_names: dict[Text, Text] = Field({}, description="By ref, the names of newly uploaded files.")


_UNCHANGED = Changes()


def adapters() -> QuerySet[Adapter]:
    return Adapter.objects.select_related("job__owner", "weights")


def show_adapter(adapter: Adapter, viewer: User) -> schemas.Adapter:
    settings, is_open, shown = adapter.job.parsed.adapter, adapter.job.is_open_to(viewer), {}
    if settings and is_open:  # A client of the first release reads these back strictly.
        shown = trainer_versions.without_unused(settings.model_dump(mode="json"), settings)
    return from_row(
        schemas.Adapter,
        adapter,
        owner=adapter.job.owner.username,
        base_revision=adapter.base_revision or None,
        data_sha256=adapter.data_sha256 or None if is_open else None,
        settings=shown,
        file_names=adapter.job.parsed.file_names if is_open else {},
        data_remarks=adapter.data_remarks if is_open else [],
        size_bytes=adapter.weights.size_bytes,
        sha256=adapter.weights.sha256,
    )


def any_adapter(adapter_id: int) -> Adapter:
    missing = f"There is no adapter {adapter_id}. `gpufleet adapters` lists them."
    return find(adapters(), missing, pk=adapter_id)


def own_adapter(
    request: HttpRequest, adapter_id: int, check: Callable[[HttpRequest, Job], Job] = lookup.owned
) -> Adapter:
    """Find an adapter whose job passes `check`: by default, one that the caller owns."""
    adapter = any_adapter(adapter_id)
    check(request, adapter.job)
    return adapter


def tagged(tag: str | None) -> QuerySet[Adapter]:
    """Filter adapters by tag. A tag is a slug, so a search of the JSON text works on any database."""
    if not tag:
        return adapters()
    return adapters().annotate(text=Cast("tags", TextField())).filter(text__contains=json.dumps(tag.lower()))


@router.get("/adapters", response=responses(schemas.Page[schemas.Adapter]))
def list_adapters(request: HttpRequest, query: Query[AdapterFilter]) -> dict[str, Any]:
    """Newest first."""
    return query.page(tagged(query.tag), lambda one: show_adapter(one, person(request)), newest_first=True)


@router.get("/adapters/{adapter_id}", response=responses(schemas.Adapter))
def get_adapter(request: HttpRequest, adapter_id: int) -> schemas.Adapter:
    return show_adapter(any_adapter(adapter_id), person(request))


@router.get(
    "/adapters/{adapter_id}/download", response=responses(None), openapi_extra=answers_with("application/zip")
)
def download_adapter(request: HttpRequest, adapter_id: int) -> StreamingHttpResponse:
    """A zip with `adapter_config.json` and `adapter_model.safetensors` at its top."""
    adapter = own_adapter(request, adapter_id, lookup.readable)
    return zips.send(registry.blobs_of(adapter), f"{slugify(adapter.name) or 'adapter'}.zip")


@router.put("/adapters/{adapter_id}/tags", response=responses(schemas.Adapter))
def set_tags(request: HttpRequest, adapter_id: int, body: Tags) -> schemas.Adapter:
    adapter = own_adapter(request, adapter_id, lookup.manageable)
    before, adapter.tags = adapter.tags, sorted({tag.lower() for tag in body.tags})
    if what := changes.between({"tags": before}, {"tags": adapter.tags}):
        adapter.save(update_fields=["tags"])
        audit.record(person(request), f"Changed adapter {adapter.pk}: {what}")
    notify.changed("adapters")
    return show_adapter(adapter, person(request))


@router.post("/adapters/{adapter_id}/continue", response=_NEW_JOB)
def continue_adapter(
    request: HttpRequest, adapter_id: int, headers: Header[Once], body: Changes = _UNCHANGED
) -> Status[schemas.Job]:
    """A job that trains on from this adapter, and registers a new one."""
    adapter = own_adapter(request, adapter_id)
    return _submitted(
        request, adapter, actions.continuing(adapter, body.adapter, body.file_names), headers.key
    )


@router.post("/adapters/{adapter_id}/merge", response=_NEW_JOB)
def merge_adapter(request: HttpRequest, adapter_id: int, headers: Header[Once]) -> Status[schemas.Job]:
    """A job whose artifacts are the base model with the adapter merged in."""
    adapter = own_adapter(request, adapter_id)
    return _submitted(request, adapter, actions.merging(adapter), headers.key)


@router.post("/adapters/{adapter_id}/try", response=_NEW_JOB)
def try_adapter(
    request: HttpRequest, adapter_id: int, headers: Header[Once], body: Prompt
) -> Status[schemas.Job]:
    """A job whose artifact `answers.json` holds what the base and the adapter answer."""
    adapter = own_adapter(request, adapter_id)
    return _submitted(
        request, adapter, actions.trying(adapter, body.prompt, body.max_new_tokens), headers.key
    )


def _submitted(request: HttpRequest, adapter: Adapter, spec: JobSpec, key: str) -> Status[schemas.Job]:
    job = actions.submit(adapter, spec, person(request), key)
    return Status(201, job_serializer.show_job(lookup.any_job(job.pk), person(request)))
