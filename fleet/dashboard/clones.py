"""Filling the submit form in from a job that was sent before."""

import contextlib
from typing import Any

from fleet.dashboard.forms import SubmitForm
from gpufleet.adapter_files import replace_names
from gpufleet.adapter_spec import FILE_SETTINGS
from gpufleet.errors import InvalidInput
from gpufleet.jobfile import write_job
from gpufleet.spec import JobSpec
from gpufleet.sweeps import as_text


def as_file(job: dict[str, Any]) -> dict[str, Any]:
    return {"kind": "file", "file": write_job(job)}


def as_fields(job: dict[str, Any]) -> dict[str, Any] | None:
    """Return the form's values for this job. None unless sending them would give the very same job."""
    spec = JobSpec.parse(job)
    initial = _values(spec)
    form = SubmitForm({field.name: field.value() for field in SubmitForm(initial=initial)})
    with contextlib.suppress(InvalidInput):
        if form.is_valid() and _meaning(form.spec()) == _meaning(spec):
            return initial
    return None


def _meaning(spec: JobSpec) -> list[dict[str, Any]]:
    """Describe a job apart from how its sweep's values were typed."""
    jobs = [spec, *(one for _, one in (spec.variants() if spec.sweep else ()))]
    return [one.model_dump(exclude={"sweep"}) for one in jobs]


def _values(spec: JobSpec) -> dict[str, Any]:
    job, uploads = spec.to_json(), {}
    for setting in FILE_SETTINGS if spec.adapter else ():
        used = f"{job['adapter'].get(setting)} {job.get('sweep')}"
        uploads[setting] = {name: ref for ref, name in spec.file_names.items() if ref in used}
        replace_names(job, setting, spec.file_names)
    # Without this, the form would give a fine-tune that ran on the CPU a card.
    no_card = {"gpus": 0} if spec.adapter and spec.resources else {}
    given = no_card | job | job.get("resources", {}) | job.get("adapter", {})
    typed = {key: _typed(key, value) for key, value in given.items() if key in SubmitForm.base_fields}
    environment = str(spec.environment or "")
    return typed | {"kind": spec.kind, "git": job.get("git"), "environment": environment, "uploads": uploads}


def _typed(key: str, value: Any) -> str | bool:
    """Write a value as it would be typed in its field."""
    if key == "sweep" and isinstance(value, dict):
        return "\n".join(f"{name} = {_typed('', values)}" for name, values in value.items())
    separator = "\n" if key in ("env", "dataset") else ", "
    if isinstance(value, dict):
        return separator.join(f"{name}={one}" for name, one in value.items())
    if isinstance(value, list):
        return separator.join(map(as_text, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return value if isinstance(value, bool) else str(value)
