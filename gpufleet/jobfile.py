"""Reading, changing and writing a job file."""

import copy
from pathlib import Path
from typing import Any

import yaml

from gpufleet import textfiles
from gpufleet.errors import InvalidInput, UserError
from gpufleet.spec import JobSpec
from gpufleet.units import MIB

# Changing a setting removes those that would override it, clash with it, or describe what it replaces.
_DISPLACES = {
    "code": ("workdir", "git"),
    "workdir": ("code", "git"),
    "adapter.dataset": ("adapter.format",),
    "adapter.epochs": ("adapter.steps",),
    "adapter.warmup_ratio": ("adapter.warmup_steps",),
    "adapter.warmup_steps": ("adapter.warmup_ratio",),
    "adapter.eval_dataset": ("adapter.validation", "adapter.eval_split"),
    "adapter.eval_split": ("adapter.validation",),
    "adapter.validation": ("adapter.eval_dataset", "adapter.eval_split"),
}


def read_job(text: str, **overrides: Any) -> JobSpec:
    data = textfiles.with_plain_keys(textfiles.load_document(text))
    if not isinstance(data, dict):
        raise UserError("this is not a job; write keys and values, such as `command: python train.py`")
    for section in {"resources", "adapter", "ddp", "environment"} & data.keys():
        data[section] = textfiles.with_plain_keys(data[section])
    return JobSpec.parse(data | overrides)


def write_job(job: dict[str, Any]) -> str:
    return yaml.safe_dump(job, sort_keys=False, allow_unicode=True, width=10_000)


def with_changes(job: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return a changed copy. A key may be dotted, such as `resources.vram`. None removes a setting."""
    job = copy.deepcopy(job)
    is_set = (key for key, value in changes.items() if value is not None or key in ("code", "workdir"))
    displaced = [other for key in is_set for other in _DISPLACES.get(key, ())]
    if str(changes.get("adapter.method", "dpo")).strip().lower() != "dpo":
        displaced.append("adapter.beta")
    for key, value in (*dict.fromkeys(displaced).items(), *changes.items()):
        *sections, last = key.split(".")
        section = job
        for name in sections:
            if value is None and name not in section:
                section = {}
                break
            if not isinstance(section := section.setdefault(name, {}), dict):
                raise InvalidInput((key[:60], f"{name:.60} has no settings of its own"))
        section[last] = value
        if value is None:
            del section[last]
    return job


def as_changes(patch: dict[str, Any]) -> dict[str, Any]:
    """Turn `{"resources": {"vram": X}}` into `{"resources.vram": X}`, so that the section's rest stays.

    An empty text removes a setting, as None does.
    """
    changes: dict[str, Any] = {}
    for key, value in patch.items():
        is_section = key in ("resources", "adapter", "ddp", "env", "slurm") and isinstance(value, dict)
        changes |= {f"{key}.{name}": one for name, one in value.items()} if is_section else {key: value}
    return {key: None if one == "" and not key.startswith("env.") else one for key, one in changes.items()}


def read_job_file(path: Path) -> JobSpec:
    try:
        with path.open("rb") as file:
            raw = file.read(MIB + 1)
        if len(raw) > MIB:
            raise UserError("a job file may be 1 MiB at most; name data with code or adapter.dataset")
        return read_job(textfiles.decode(raw))
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from None
    except UserError as error:
        raise UserError("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None
