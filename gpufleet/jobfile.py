"""Reading, changing and writing a job file."""

import copy
from pathlib import Path
from typing import Any

import yaml

from gpufleet import textfiles
from gpufleet.errors import InvalidInput, UserError
from gpufleet.spec import JobSpec
from gpufleet.units import MIB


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
    """A key may be dotted, such as `resources.vram`. None removes a setting."""
    job = copy.deepcopy(job)
    if changes.keys() & {"code", "workdir"}:
        job = {key: value for key, value in job.items() if key not in ("code", "workdir", "git")}
    for key, value in changes.items():
        *sections, last = key.split(".")
        section = job
        for name in sections:
            if not isinstance(section := section.setdefault(name, {}), dict):
                raise InvalidInput((key[:60], f"{name:.60} has no settings of its own"))
        section[last] = value
        if value is None:
            del section[last]
    return job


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
