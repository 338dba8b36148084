"""Filling in the submit form from an earlier job."""

import contextlib
import re
import shlex
from typing import Any

from django.utils import timezone

from fleet.dashboard.forms import SubmitForm
from fleet.dashboard.tabs import COMMAND_FIELD, SECTIONS, TABS
from gpufleet.errors import InvalidInput
from gpufleet.jobfile import with_changes, write_job
from gpufleet.spec import JobSpec
from gpufleet.sweeps import as_text

_PLACEHOLDER = re.compile(r"[\w=./-]*\{[\w.-]+\}[\w./-]*")


def initial_values(job: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the values for every tab of the form, and the settings that only its job file holds.

    The form opens on the job file if the fields would not give the same job.
    """
    # The form's own control holds the folder, so that removing it there removes it.
    in_the_file = {key: value for key, value in job.items() if key not in ("code", "git")}
    folder = {"code": job.get("code"), "git": job.get("git")}
    try:
        spec = JobSpec.parse(job)
    except InvalidInput:
        return {"kind": "file", "file": write_job(in_the_file), **folder}, []
    if spec.start_at and spec.start_at < timezone.now():
        return initial_values(with_changes(job, {"start_at": None}))
    values = _values(spec) | {"file": write_job(in_the_file)}
    differing = _differing(spec, values)
    is_same_in_bash = isinstance(spec.command, list)
    lost = [key for key in differing if not (key == COMMAND_FIELD and is_same_in_bash)]
    return values | ({"kind": "file"} if differing else {}), lost


def _differing(spec: JobSpec, values: dict[str, Any]) -> list[str]:
    """List the settings in which the job that these fields give is not `spec`."""
    form = SubmitForm({field.name: field.value() for field in SubmitForm(initial=values)})
    with contextlib.suppress(InvalidInput):
        if form.is_valid():
            again, original = _expanded(form.spec()), _expanded(spec)
            if len(again) != len(original):
                return ["sweep"]
            keys = [key for key, value in original[0].items() if again[0][key] != value]
            return keys or ["sweep"] * (again != original)
    beyond = [key for key in spec.to_json() if key not in (*SubmitForm.base_fields, *SECTIONS)]
    return beyond or ["sweep" if spec.sweep else "kind"]


def _expanded(spec: JobSpec) -> list[dict[str, Any]]:
    """Return the job and its sweep's variants, to compare them however the sweep was typed."""
    jobs = [spec, *(one for _, one in (spec.variants() if spec.sweep else ()))]
    return [one.model_dump(exclude={"sweep"}) for one in jobs]


def _values(spec: JobSpec) -> dict[str, Any]:
    given = TABS.get(spec.kind, TABS["command"]).settings_of(spec)
    typed = {key: _typed(key, value) for key, value in given.items() if key in SubmitForm.base_fields}
    hidden = {"git": given.get("git"), "uploads": given.get("uploads", {})}
    kind = spec.kind if spec.kind in TABS else "command"
    return typed | hidden | {"kind": kind, "environment": str(spec.environment or "")}


def _typed(key: str, value: Any) -> str | bool:
    """Write a value as it would be typed in its field."""
    if key == "sweep":
        grid = value if isinstance(value, dict) else {}
        return "\n".join(f"{name} = {_typed('', values)}" for name, values in grid.items())
    if key == COMMAND_FIELD and isinstance(value, list):
        # A sweep quotes each value as it fills it in.
        return " ".join(word if _PLACEHOLDER.fullmatch(word) else shlex.quote(word) for word in value)
    separator = "\n" if key in ("env", "dataset") else ", "
    if isinstance(value, dict):
        return separator.join(f"{name}={one}" for name, one in value.items())
    if isinstance(value, list):
        return separator.join(map(as_text, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return value if isinstance(value, bool) else str(value)
