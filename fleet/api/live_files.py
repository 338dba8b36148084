"""The routes for the files of a job that is still running, which its worker sends through a tunnel."""

import contextlib
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.utils.http import content_disposition_header
from ninja import Field, Query, Router, Schema

from fleet.accounts.auth import person
from fleet.api import lookup
from fleet.core import handover
from fleet.core.body_limits import Receive, Scope, Send, until_gone
from fleet.core.pagination import Paging, answers_with, responses
from fleet.tunnel import access, meeting
from fleet.tunnel.asgi_link import refuse
from fleet.workers import job_tokens
from gpufleet import schemas
from gpufleet.fields import MAX_ID, Line, Text
from gpufleet.files import MAX_STORED_PATH_CHARS
from gpufleet.tunnel.messages import Request
from gpufleet.tunnel.stream import Stream, TunnelError, first_of

router = Router(tags=["results"])
_UNREACHED = {502: schemas.Error, 503: schemas.Error}
_AS_JSON = {"Content-Type": "application/json"}


class Which(Schema):
    node: Line | None = Field(None, description="For a job on several nodes; by default, the first.")
    checkpoint: bool = Field(False, description="Its checkpoint folder.")


class LivePage(Which, Paging):
    containing: Text = Field("", max_length=200, description="Only the paths with this in them.")


class LiveRange(Which):
    offset: int = Field(0, ge=0, le=MAX_ID, description="In bytes.")


@router.get("/jobs/{job_id}/live-files", response=responses(schemas.Page[schemas.LiveFile]) | _UNREACHED)
def list_live_files(request: HttpRequest, job_id: int, query: Query[LivePage]) -> HttpResponse:
    """What would be a running job's artifacts if it ended now."""
    page = {"path": query.containing, "offset": int(query.cursor or 0), "limit": query.limit}
    return _from_worker(request, job_id, query, _AS_JSON, target="list", **page)


@router.get(
    "/jobs/{job_id}/live-files/{path:path}",
    response=responses(None) | _UNREACHED,
    openapi_extra=answers_with("application/octet-stream"),
)
def get_live_file(request: HttpRequest, job_id: int, path: str, query: Query[LiveRange]) -> HttpResponse:
    """A running job's file, up to the length that it has now. The job may be writing it."""
    name = "".join(filter(str.isprintable, path.rpartition("/")[2][-200:]))
    headers = {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": content_disposition_header(True, name) or "attachment",
    }
    asked = {"path": path[:MAX_STORED_PATH_CHARS], "offset": query.offset}
    return _from_worker(request, job_id, query, headers, target="read", **asked)


def _from_worker(
    request: HttpRequest, job_id: int, which: Which, headers: dict[str, str], **fields: Any
) -> HttpResponse:
    launch = access.running_launch(lookup.open_job(request, job_id), which.node)
    asked = Request(launch=launch.pk, checkpoint=which.checkpoint, **fields)
    user_id, is_of_a_job = person(request).pk, job_tokens.PREFIX in request.headers.get("Authorization", "")

    async def answer(scope: Scope, receive: Receive, send: Send) -> None:
        grant = access.Grant(access.Credential.of(scope, writes=False), job_id, access.may_read)
        try:
            with meeting.counted(user_id):
                stream, size = await meeting.open_stream(launch.node_id, asked)
                async with stream:
                    sending = first_of(_send(stream, size, headers, send), until_gone(receive))
                    with contextlib.suppress(TunnelError):  # The answer has begun, and breaks off.
                        await (sending if is_of_a_job else access.while_granted(grant, sending))
        except TunnelError as refusal:
            await refuse(scope, send, refusal.status, str(refusal))

    return handover.to(request, answer)


async def _send(stream: Stream, size: int, headers: dict[str, str], send: Send) -> None:
    safely = {"X-Content-Type-Options": "nosniff", "Cross-Origin-Resource-Policy": "same-origin"}
    fields = headers | safely | {"Content-Length": str(size), "Cache-Control": "no-store"}
    listed = [(name.lower().encode(), value.encode()) for name, value in fields.items()]
    await send({"type": "http.response.start", "status": 200, "headers": listed})
    while size > 0 and (block := await stream.read_bytes()):
        size -= len(block)
        await send({"type": "http.response.body", "body": block, "more_body": True})
    await send({"type": "http.response.body"})
