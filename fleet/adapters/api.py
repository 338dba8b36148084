from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest, StreamingHttpResponse
from django.utils.text import slugify
from ninja import Query, Router

from fleet.adapters import registry
from fleet.adapters.models import Adapter
from fleet.jobs import access
from fleet.web.errors import find
from fleet.web.files import as_download
from fleet.web.paging import Paging, responses
from gpufleet import schemas

router = Router(tags=["adapters"])
_ZIP = {"content": {"application/zip": {"schema": {"type": "string", "format": "binary"}}}}


def adapters() -> QuerySet[Adapter]:
    return Adapter.objects.select_related("job__owner", "weights")


def show_adapter(adapter: Adapter) -> schemas.Adapter:
    return schemas.Adapter(
        id=adapter.pk,
        name=adapter.name,
        job_id=adapter.job_id,
        owner=adapter.job.owner.username,
        base_model=adapter.base_model,
        rank=adapter.rank,
        steps=adapter.steps,
        first_loss=adapter.first_loss,
        last_loss=adapter.last_loss,
        size_bytes=adapter.weights.size_bytes,
        sha256=adapter.weights.sha256,
        created_at=adapter.created_at,
    )


def _adapter(adapter_id: int) -> Adapter:
    return find(
        adapters(), f"There is no adapter {adapter_id}. `gpufleet adapters` lists them.", pk=adapter_id
    )


@router.get("/adapters", response=responses(schemas.Page[schemas.Adapter]))
def list_adapters(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    """Newest first."""
    return query.page(adapters(), show_adapter, newest_first=True)


@router.get("/adapters/{adapter_id}", response=responses(schemas.Adapter))
def get_adapter(request: HttpRequest, adapter_id: int) -> schemas.Adapter:
    return show_adapter(_adapter(adapter_id))


@router.get(
    "/adapters/{adapter_id}/download", response=responses(None), openapi_extra={"responses": {200: _ZIP}}
)
def download_adapter(request: HttpRequest, adapter_id: int) -> StreamingHttpResponse:
    """A zip with `adapter_config.json` and `adapter_model.safetensors` at its top."""
    adapter = _adapter(adapter_id)
    access.own_job(request, adapter.job_id)
    response = StreamingHttpResponse(registry.zip_of(adapter), content_type="application/zip")
    return as_download(response, f"{slugify(adapter.name) or 'adapter'}.zip")
