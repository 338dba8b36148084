"""Filling in the submit form from an earlier job."""

import contextlib
from typing import Any

from fleet.dashboard.forms import SubmitForm
from fleet.dashboard.tabs import TABS
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec
from gpufleet.sweeps import as_text


def as_fields(job: dict[str, Any]) -> dict[str, Any] | None:
    """Return the form's values for the job, or None if submitting them would not give the same job."""
    spec = JobSpec.parse(job)
    initial = _values(spec)
    form = SubmitForm({field.name: field.value() for field in SubmitForm(initial=initial)})
    with contextlib.suppress(InvalidInput):
        if form.is_valid() and _expanded(form.spec()) == _expanded(spec):
            return initial
    return None


def _expanded(spec: JobSpec) -> list[dict[str, Any]]:
    """Return the job and its sweep's variants, to compare them however the sweep was typed."""
    jobs = [spec, *(one for _, one in (spec.variants() if spec.sweep else ()))]
    return [one.model_dump(exclude={"sweep"}) for one in jobs]


def _values(spec: JobSpec) -> dict[str, Any]:
    given = TABS.get(spec.kind, TABS["command"]).settings_of(spec)
    typed = {key: _typed(key, value) for key, value in given.items() if key in SubmitForm.base_fields}
    hidden = {"git": given.get("git"), "uploads": given.get("uploads", {})}
    return typed | hidden | {"kind": spec.kind, "environment": str(spec.environment or "")}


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
