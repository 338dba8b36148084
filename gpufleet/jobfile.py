"""Reading a job file."""

from pathlib import Path

from gpufleet import textfiles
from gpufleet.errors import UserError
from gpufleet.spec import JobSpec
from gpufleet.units import MIB


def read_job_file(path: Path) -> JobSpec:
    try:
        with path.open("rb") as file:
            raw = file.read(MIB + 1)
        if len(raw) > MIB:
            raise UserError("a job file may be 1 MiB at most; name data with code or adapter.dataset")
        data = textfiles.with_plain_keys(textfiles.load_document(textfiles.decode(raw)))
        if not isinstance(data, dict):
            raise UserError("this is not a job; write keys and values, such as `command: python train.py`")
        for section in {"resources", "adapter", "ddp"} & data.keys():
            data[section] = textfiles.with_plain_keys(data[section])
        return JobSpec.parse(data)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from None
    except UserError as error:
        raise UserError("\n".join(f"{path}: {line}" for line in str(error).splitlines())) from None
