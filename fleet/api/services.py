"""The routes for sharing a service, and for serving adapters."""

from typing import Any

from django.http import HttpRequest
from ninja import Router, Status

from fleet.accounts.auth import person
from fleet.adapters import serving
from fleet.api import lookup
from fleet.api.adapters import own_adapter, show_adapter
from fleet.api.jobs import get_job
from fleet.core.pagination import responses
from fleet.services import addresses
from gpufleet import schemas
from gpufleet.fields import Strict
from gpufleet.service_spec import Share

router = Router(tags=["services"])


class Sharing(Strict):
    share: Share


@router.post("/jobs/{job_id}/share", response=responses(schemas.Job))
def share_service(request: HttpRequest, job_id: int, body: Sharing) -> schemas.Job:
    """Open a service's address to the members of its project, or to its owner alone."""
    addresses.share(lookup.owned(request, lookup.any_job(job_id)), person(request), body.share)
    return get_job(request, job_id)


@router.post("/model-servers", response=responses(schemas.Page[schemas.Job], 201))
def serve_adapters(request: HttpRequest, body: serving.Wish) -> Status[dict[str, Any]]:
    """Serve adapters at /openai/v1. The items are the model servers that were started or joined."""
    adapters = [own_adapter(request, adapter_id) for adapter_id in body.adapters]
    jobs = serving.serve(adapters, body, person(request))
    return Status(201, {"items": [get_job(request, job.pk) for job in jobs], "next": None})


@router.post("/adapters/{adapter_id}/unserve", response=responses(schemas.Adapter))
def unserve_adapter(request: HttpRequest, adapter_id: int) -> schemas.Adapter:
    """Stop serving an adapter. A model server ends with its last one."""
    serving.unserve(adapter := own_adapter(request, adapter_id), person(request))
    return show_adapter(adapter, person(request))
