"""Sending the local files that a job names, and putting their references in their place."""

import contextlib
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx2

from gpufleet import schemas, transfer
from gpufleet.adapter_spec import HUB_PREFIX, is_hub_name
from gpufleet.datasets import check_examples, formats
from gpufleet.errors import InvalidInput, UserError
from gpufleet.packing import pack_folder
from gpufleet.provenance import git_state
from gpufleet.spec import JobSpec, upload_digest

Bar = Callable[[str], AbstractContextManager[transfer.OnProgress | None]]


def no_bar(label: str) -> AbstractContextManager[None]:
    return contextlib.nullcontext()


@dataclass(frozen=True)
class Uploader:
    base: Path
    """What paths are relative to."""
    http: httpx2.Client | None
    """Local files are checked either way, but sent only with this."""
    bar: Bar = no_bar

    def resolve(self, spec: JobSpec) -> JobSpec:
        """One upload serves a whole sweep."""
        job = spec.to_json()
        if spec.adapter:
            variants = spec.variants() if spec.sweep else [({}, spec)]
            found = {one.adapter.dataset: one for _, one in variants if one.adapter}
            resolved = {named: self.dataset(one) for named, one in found.items()}
            kinds = {changes.get("format") for changes in resolved.values()}
            job["adapter"] |= {"format": kinds.pop()} if len(kinds) == 1 and None not in kinds else {}
            _replace(job, "dataset", lambda named: resolved.get(named, {}).get("dataset", named))
            _replace(job, "base_model", self._model)
        if spec.code is not None and upload_digest(spec.code) is None:
            job |= self.code(spec.code)
        return JobSpec.parse(job)

    def code(self, named: str) -> dict[str, Any]:
        folder = self.base / Path(named).expanduser()
        with tempfile.TemporaryFile() as archive:
            with self.bar("Packing the code"):
                pack_folder(folder, archive)
            return {"code": self._send(archive, "the code") or named, "git": git_state(folder)}

    def dataset(self, spec: JobSpec) -> dict[str, str]:
        """The adapter settings that stand for its data set on the fleet."""
        assert spec.adapter
        named, file_format = spec.adapter.dataset, spec.adapter.format
        path = self.base / Path(named).expanduser()
        if upload_digest(named) is not None or named.startswith(HUB_PREFIX) or spec.named_dataset:
            return {}
        if path.is_dir():
            return {"dataset": str(path.resolve())}
        if not path.exists():
            if named.startswith("/") or spec.workdir or spec.code:
                return {}
            if is_hub_name(named):
                return {"dataset": HUB_PREFIX + named}
            raise UserError(
                f"adapter.dataset: {path} is not a file; "
                "give one relative to the job file, an absolute path on the hosts, or a Hub data set's name"
            )
        file_format = formats.format_by_name(path.name) if file_format == "auto" else file_format
        try:
            with contextlib.suppress(formats.NeedsPyarrow), self.bar(f"Checking {path.name}"):
                check_examples(path, file_format, spec.adapter.columns)
        except InvalidInput as error:
            raise InvalidInput(
                *((f"{path} {where}".strip(), what) for where, what in error.problems)
            ) from None
        with path.open("rb") as file:
            uploaded = {"dataset": self._send(file, path.name) or named}
        return uploaded | ({"format": file_format} if file_format != spec.adapter.format else {})

    def _send(self, file: IO[bytes], what: str) -> str | None:
        if self.http is None:
            return None
        with self.bar(f"Uploading {what}") as on_progress:
            answer = transfer.upload(
                self.http, "/uploads/resumable", file, transfer.for_a_minute(), on_progress
            )
        return schemas.Upload.model_validate_json(answer.content).ref

    def _model(self, name: str) -> str:
        """A model's folder is not uploaded: the hosts must have it at the same path."""
        folder = self.base / Path(name).expanduser()
        return str(folder.resolve()) if len(name) < 255 and (folder / "config.json").is_file() else name


def _replace(job: dict[str, Any], setting: str, change: Callable[[str], str]) -> None:
    """In the adapter's settings, and among the values of its sweep."""
    job["adapter"][setting] = change(job["adapter"][setting])
    sweep = job.get("sweep") or []
    for values in sweep if isinstance(sweep, list) else [sweep]:
        for key in values.keys() & {setting, f"adapter.{setting}"}:
            given = values[key]
            values[key] = (
                [change(str(one)) for one in given] if isinstance(given, list) else change(str(given))
            )
