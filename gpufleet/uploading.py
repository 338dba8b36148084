"""Sending the local files that a job names, and putting their references in their place."""

import contextlib
import tempfile
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import httpx2

from gpufleet import adapter_files, schemas, transfer
from gpufleet.adapter_spec import FILE_SETTINGS, HUB_PREFIX, AdapterSpec, is_hub_name
from gpufleet.datasets import formats
from gpufleet.errors import InvalidInput, UserError
from gpufleet.jobfile import with_changes
from gpufleet.packing import pack_folder
from gpufleet.provenance import git_state
from gpufleet.spec import JobSpec, named_dataset, upload_digest

Bar = Callable[[str], AbstractContextManager[transfer.OnProgress | None]]


def no_bar(label: str) -> AbstractContextManager[None]:
    return contextlib.nullcontext()


def _jobs_of(spec: JobSpec) -> list[JobSpec]:
    return [one for _, one in spec.variants()] if spec.sweep else [spec]


@dataclass(frozen=True)
class Uploader:
    base: Path
    """What paths are relative to."""
    http: httpx2.Client | None
    """Local files are checked either way, but sent only with this."""
    bar: Bar = no_bar
    _checked: list[object] = field(default_factory=list)

    def resolve(self, spec: JobSpec) -> JobSpec:
        """Return the job with its local files uploaded. One upload serves a whole sweep."""
        job = self._with_files(spec, FILE_SETTINGS)
        if spec.adapter:
            models = (one.adapter.base_model for one in _jobs_of(spec) if one.adapter)
            adapter_files.replace_names(job, "base_model", {name: self._model(name) for name in set(models)})
        if spec.code is not None and upload_digest(spec.code) is None:
            job |= self.code(spec.code)
        return JobSpec.parse(job)

    def changed_files(self, job: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """Upload the data and template that `changes` to a job name. Return the changes that name them."""
        settings = adapter_files.names_files(changes)
        changed = self._with_files(JobSpec.parse(with_changes(job, changes)), settings)
        return {
            **{f"adapter.{key}": value for key, value in changed["adapter"].items() if key in settings},
            **{f"file_names.{ref}": name for ref, name in changed["file_names"].items()},
        }

    def code(
        self, named: str, added: Mapping[str, Path] = {}, without: Collection[Path] = ()
    ) -> dict[str, Any]:
        folder = self.base / Path(named).expanduser()
        with tempfile.TemporaryFile() as archive:
            with self.bar("Packing the code"):
                pack_folder(folder, archive, added, without)
            return {"code": self._send(archive, "the code") or named, "git": git_state(folder)}

    def _with_files(self, spec: JobSpec, settings: Collection[str]) -> dict[str, Any]:
        """Return the job with the files of these settings as the fleet knows them. All are checked first."""
        job, names = spec.to_json(), dict(spec.file_names)
        found: dict[str, dict[str, str | Path]] = {setting: {} for setting in settings}
        for one in _jobs_of(spec) if spec.adapter else ():
            for setting, named in (pair for pair in one.adapter_files if pair[0] in settings):
                source = found[setting][named] = self._find(setting, named, one)
                if one.adapter and isinstance(source, Path):
                    self._check(source, setting, one.adapter)

        refs: dict[str | Path, str] = {}
        for source in (source for sources in found.values() for source in sources.values()):
            if isinstance(source, str):
                refs[source] = source
            elif source not in refs:
                with source.open("rb") as file:
                    ref = self._send(file, source.name)
                refs[source] = ref or str(source)
                names |= {ref: source.name} if ref else {}
        for setting, sources in found.items() if spec.adapter else ():
            known = {named: refs[source] for named, source in sources.items()}
            adapter_files.replace_names(job, setting, known)
        return job | {"file_names": names}

    def _find(self, setting: str, named: str, spec: JobSpec) -> str | Path:
        """Return the local file to upload, or else what the hosts know it as."""
        if upload_digest(named) is not None or named.startswith(HUB_PREFIX) or named_dataset(named):
            return named
        path, is_data = self.base / Path(named).expanduser(), setting != "chat_template"
        if path.is_dir():
            if is_data:
                return str(path.resolve())
        elif path.exists():
            return path
        elif named.startswith("/") or spec.workdir or spec.code:
            return named
        elif is_data and is_hub_name(named):
            return HUB_PREFIX + named
        places = ", an absolute path on the hosts, or a Hub data set's name"
        raise UserError(
            f"adapter.{setting}: {path} is not a file; "
            f"give one relative to the job file{places if is_data else ', or an absolute path on the hosts'}"
        )

    def _check(self, path: Path, setting: str, settings: AdapterSpec) -> None:
        if (key := [path, adapter_files.check_key(path.name, setting, settings)]) in self._checked:
            return
        try:
            with contextlib.suppress(formats.NeedsPyarrow), self.bar(f"Checking {path.name}"):
                adapter_files.check_file(path, path.name, setting, settings)
        except InvalidInput as error:
            raise InvalidInput(
                *((f"{path} {where}".strip(), what) for where, what in error.problems)
            ) from None
        self._checked.append(key)

    def _send(self, file: IO[bytes], what: str) -> str | None:
        if self.http is None:
            return None
        with self.bar(f"Uploading {what}") as on_progress:
            answer = transfer.upload(
                self.http, "/uploads/resumable", file, transfer.for_a_minute(), on_progress
            )
        return schemas.Upload.model_validate_json(answer.content).ref

    def _model(self, name: str) -> str:
        """Return a local model folder's full path, which the hosts must share, or else `name` as it is."""
        folder = self.base / Path(name).expanduser()
        return str(folder.resolve()) if len(name) < 255 and (folder / "config.json").is_file() else name
