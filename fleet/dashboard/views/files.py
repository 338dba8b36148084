"""Browsing a job's artifacts and its checkpoint."""

import codecs
from dataclasses import dataclass

from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.accounts.auth import person
from fleet.api import lookup
from fleet.core.blobs import blob_path
from fleet.dashboard.views.filters import Window, is_id
from fleet.jobs.models import Artifact
from fleet.serializers.job_serializer import show_job

PREVIEW_BYTES = 256 * 1024
# SVG is left out: it can hold script, so it is shown as text.
_IMAGES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8")


@dataclass
class Entry:
    name: str
    path: str
    is_folder: bool
    size_bytes: int = 0
    files: int = 0


def entries_in(files: QuerySet[Artifact], folder: str) -> list[Entry]:
    """List a folder's entries, folders first. `folder` is empty, or ends in a slash."""
    found: dict[str, Entry] = {}
    for path, size_bytes in files.filter(path__startswith=folder).values_list("path", "size_bytes"):
        if path.startswith(folder):  # SQLite's match ignores case.
            name, slash, _ = path.removeprefix(folder).partition("/")
            entry = found.setdefault(name + slash, Entry(name + slash, folder + name + slash, bool(slash)))
            entry.size_bytes, entry.files = entry.size_bytes + size_bytes, entry.files + 1
    return sorted(found.values(), key=lambda entry: (not entry.is_folder, entry.name))


def browse(request: HttpRequest, job_id: int) -> HttpResponse:
    job, path = lookup.open_job(request, job_id), request.GET.get("path", "").replace("\0", "")
    checkpoint = request.GET.get("checkpoint") == "true"
    number = None if checkpoint or not is_id(request.GET.get("attempt", "")) else int(request.GET["attempt"])
    files, parts, attempt = (
        lookup.files_of(job, number, checkpoint),
        path.split("/"),
        lookup.attempt_of(job, number),
    )
    attempts = show_job(job, person(request)).attempts
    context: dict[str, object] = {
        "page": "job",
        "job": job,
        "path": path,
        "checkpoint": str(checkpoint).lower(),
        "which": f"checkpoint={str(checkpoint).lower()}" + f"&attempt={number}" * bool(number),
        "attempts": attempts,
        "has_checkpoint": checkpoint or lookup.files_of(job, None, checkpoint=True).exists(),
        "attempt": attempts[attempt.number - 1] if attempt else None,
        "deletes": job.is_managed_by(person(request)) and not job.active,
        "trail": [(name, "/".join(parts[: at + 1]) + "/") for at, name in enumerate(parts[:-1])],
        "name": parts[-1],
    }
    if not parts[-1]:
        context["pages"] = Window.of(request, "files", entries_in(files, path), 200)
    elif file := files.filter(path=path).first():
        context |= {"file": file, **_preview(file)}
    else:
        raise Http404("The job has no such file.")
    return render(request, "dashboard/files.html", context)


def _preview(file: Artifact) -> dict[str, object]:
    """Return the template's context for an image or a text file, and nothing for other files."""
    with blob_path(file.sha256).open("rb") as source:
        head = source.read(PREVIEW_BYTES)
    if head.startswith(_IMAGES):
        return {"is_image": True}
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError:
        return {}
    return {} if "\0" in text else {"text": text, "is_cut": file.size_bytes > len(head)}
