"""Reading the examples that a fine-tune's trainer rendered, and its worker sent."""

from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from fleet.core.blobs import blob_path
from fleet.jobs.models import Artifact, Attempt, Job
from gpufleet import schemas, wire
from gpufleet.units import MIB

MAX_BYTES = 16 * MIB


def preview_of(job: Job, attempt: Attempt | None = None) -> schemas.DataPreview | None:
    """Return the examples of that attempt, or by default of the latest one that sent any."""
    sent = Artifact.objects.filter(launch__attempts__job=job, area=wire.EXAMPLES, size_bytes__lte=MAX_BYTES)
    if attempt is not None:
        sent = sent.filter(launch__attempts=attempt)
    file = sent.order_by("pk").last()
    return _read(blob_path(file.sha256)) if file else None


@lru_cache(maxsize=8)
def _read(blob: Path) -> schemas.DataPreview | None:
    """Parse a blob once, as a running job's page asks for it again and again."""
    try:
        return schemas.DataPreview.model_validate_json(blob.read_bytes())
    except ValidationError:
        return None


def why_none(job: Job) -> str:
    if job.kind != "adapter":
        return f"Job {job.pk} is no fine-tune, so it has no examples. Name a job of kind adapter."
    here = "`gpufleet train FILE --preview 5` shows them without a server."
    if job.active:
        return f"Job {job.pk} has no examples yet. They arrive once it has started and read its data. {here}"
    causes = "it ended before it read its data, its worker was too old, or they were deleted for their age"
    return f"Job {job.pk} has no examples: {causes}. {here}"
