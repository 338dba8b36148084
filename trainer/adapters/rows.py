"""Reads a job's data row by row, and counts the rows that are kept, cut, skipped or malformed."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.datasets import MAX_PROBLEMS, Example, formats, read_rows
from gpufleet.datasets.lines import Place
from gpufleet.datasets.splits import SplitRange, parse_split
from gpufleet.datasets.tally import Tally
from gpufleet.errors import InvalidInput

from ..errors import TrainingError
from . import sources
from .template import Unfit
from .tokens import Encoded, Encoder


@dataclass(frozen=True)
class Outcome:
    file: str
    place: Place
    encoded: Encoded
    problem: str = ""
    prompt_format: str = ""


class Rows:
    """The rows that `dataset` and `split` name, or those that `eval_dataset` and `eval_split` do."""

    def __init__(
        self, settings: AdapterSpec, folder: Path, file_names: Mapping[str, str], for_validation: bool = False
    ) -> None:
        self._settings = settings
        self.setting = "eval_dataset" if for_validation else "dataset"
        self._split = settings.eval_split if for_validation else settings.split
        datasets = [settings.eval_dataset] if for_validation and settings.eval_dataset else settings.datasets
        ranges = parse_split(self._split) if self._split else [None]
        self._parts = [
            (sources.files_of(dataset, folder, part.name if part else None, self.setting), part)
            for dataset in datasets
            for part in ranges
        ]
        self._files = [path for files, _ in self._parts for path in files]
        self._names = {path: file_names.get(str(path), path.name) for path in self._files}
        self.tally = Tally()
        self._malformed: list[tuple[str, str]] = []

    @property
    def sha256(self) -> str:
        """Return a single file's hash, or the hash of several files' hashes."""
        digests = [_file_sha256(path, path.stat().st_mtime_ns, path.stat().st_size) for path in self._files]
        return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()

    @property
    def key(self) -> str:
        """Return a cache key of all that the rows and the remarks on them depend on."""
        settings, names = self._settings, [self._names[path] for path in self._files]
        return json.dumps(
            [self.sha256, names, self._split, settings.format, settings.columns, settings.method]
        )

    def outcomes(self, encoder: Encoder) -> Iterator[Outcome]:
        """Encode each row, stopping early once `check` is sure to refuse the data."""
        self.tally, self._malformed = Tally(), []
        for name, place, example in self._read():
            where = f"{name} {place}" if len(self._names) > 1 else str(place)
            self.tally.rows += 1
            if isinstance(example, str):
                self._malformed.append((f"{name}: {place}", example))
                yield Outcome(name, place, Encoded(), example)
            else:
                encoded, problem = self._encoded(example, encoder, where)
                yield Outcome(name, place, encoded, problem, encoder.prompt_format(example))
            if len(self._malformed) >= MAX_PROBLEMS or self.tally.is_hopeless:
                return

    def check(self) -> None:
        """Raise `TrainingError` if a row read so far is malformed, or too few can be trained on."""
        if self._malformed:
            first_places = {problem: where for where, problem in reversed(self._malformed)}
            distinct = [(where, what) for where, what in self._malformed if first_places[what] == where]
            raise self._error("", InvalidInput(*distinct))
        name = self._names[self._files[0]] if len(self._names) == 1 else ""
        if not self.tally.rows:
            empty = f"the split {self._split} has" if self._split else "it holds"
            raise self._error(
                name, InvalidInput(("", f"{empty} no examples; check that it is the right one"))
            )
        try:
            self.tally.check()
        except InvalidInput as error:
            raise self._error(name, error) from None

    def _encoded(self, example: Example, encoder: Encoder, where: str) -> tuple[Encoded, str]:
        try:
            if misfit := example.misfit(self._settings.method):
                raise Unfit(misfit)
            encoded = encoder.encode(example, self.tally.rows % 2**31)
        except Unfit as unfit:
            self.tally.add("unfit", str(unfit), where)
            return Encoded(), str(unfit)
        if encoded.skipped:
            self.tally.add("skipped", encoded.skipped, where)
            return encoded, encoded.skipped
        if encoded.cut:
            text = f"has more to learn past {encoder.max_length:,} tokens; raise adapter.max_length"
            self.tally.add("cut", text, where)
        for note in encoded.notes:
            self.tally.add("note", note, where)
        self.tally.add_unused(example.unused_keys, where)
        return encoded, ""

    def _read(self) -> Iterator[tuple[str, Place, Example | str]]:
        for files, part in self._parts:
            part = part or SplitRange("")
            count = sum(1 for _ in self._rows_of(files)) if part.needs_count else 0
            yield from islice(self._rows_of(files), *part.bounds(count))

    def _rows_of(self, files: list[Path]) -> Iterator[tuple[str, Place, Example | str]]:
        for path in files:
            name = self._names[path]
            try:
                for place, example in read_rows(path, self._settings.format, self._settings.columns, name):
                    yield name, place, example
            except (InvalidInput, formats.NeedsPyarrow) as error:
                raise self._error(name, error) from None

    def _error(self, name: str, error: Exception) -> TrainingError:
        said = "; ".join(str(error).splitlines())
        return TrainingError(": ".join(filter(None, [f"adapter.{self.setting}", name, said])))


@cache
def _file_sha256(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
