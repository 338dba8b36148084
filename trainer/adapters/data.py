"""An adapter's samples: tokenised once, split for validation, and drawn in a seeded order."""

import hashlib
import json
import math
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.datasets import formats, read_examples
from gpufleet.errors import InvalidInput
from gpufleet.tickets import Ticket

from ..errors import TrainingError
from ..store import packed
from . import sources, tokens
from .base import Base
from .samples import Sample

HELD_OUT_SHARE = 0.02
HELD_OUT_RANGE = (8, 256)


class Data:
    def __init__(
        self,
        settings: AdapterSpec,
        folder: Path,
        base: Base,
        on_progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        """`on_progress` gets the number of examples read so far, and may raise to give up."""
        self._settings, self._tokenizer = settings, base.tokenizer
        self.max_length = base.max_length(settings)
        self._files = sources.files_of(settings.dataset, folder)
        self.sha256 = _sha256(self._files)
        reading = [self.sha256, [self._format_of(path) for path in self._files], settings.columns]
        key = [*reading, _identity(base.tokenizer), self.max_length, tokens.VERSION]
        self._store = packed.cached(key, lambda notes: self._tokenise(notes, on_progress))
        self.cut, self.skipped = self._store.notes["cut"], self._store.notes["skipped"]
        if not self._store:
            raise TrainingError(
                f"None of the {self.skipped} examples has an answer token within {self.max_length} tokens. "
                "Raise adapter.max_length, and check that they have answers."
            )
        self.prompt_format: str = self._store.notes["format"]
        # The split doesn't depend on the job's seed, so that a sweep's losses can be compared.
        count = held_out_count(settings.validation, len(self._store))
        self._held_out = np.sort(_permutation(len(self._store), 2**32 - 1)[:count])
        self.examples = len(self._store) - count

    @classmethod
    def of(cls, ticket: Ticket, base: Base, on_progress: Callable[[int], None] = lambda _: None) -> "Data":
        return cls(ticket.settings, ticket.folder, base, on_progress)

    @property
    def hashes(self) -> list[str]:
        return [self.sha256]

    def save_template(self, out: Path) -> None:
        pass

    def held_out(self) -> list[Sample]:
        return [Sample(self._store[index]) for index in self._held_out.tolist()]

    @property
    def held_out_count(self) -> int:
        return len(self._held_out)

    def __len__(self) -> int:
        return self.examples

    def __getitem__(self, number: int) -> bytes:
        return self.sample(number).stored

    def facts(self) -> dict[str, Any]:
        return {
            "examples": self.examples,
            "examples_held_out": self.held_out_count,
            "examples_cut": self.cut,
            "examples_skipped": self.skipped,
            "data_sha256": self.sha256,
            "prompt_format": self.prompt_format,
        }

    def in_words(self) -> str:
        return (
            f"{self.examples:,} examples to train on and {self.held_out_count} held out; {self.cut:,} cut "
            f"to {self.max_length} tokens; {self.skipped:,} skipped for having no answer token"
        )

    def sample(self, number: int) -> Sample:
        """One of the `examples` that are not held out."""
        skipped = np.searchsorted(self._held_out - np.arange(len(self._held_out)), number, side="right")
        return Sample(self._store[number + int(skipped)])

    def numbers(self, step: int) -> list[int]:
        """The samples of a step counted from 0. Each epoch is one permutation, seeded by `seed + epoch`."""
        size = self._settings.samples_per_step
        epoch, at = divmod(step, math.ceil(self.examples / size))
        order = _permutation(self.examples, self._settings.seed + epoch)
        return list(map(int, order[at * size : (at + 1) * size]))

    def _format_of(self, path: Path) -> str:
        given = self._settings.format
        return formats.format_by_name(path.name) if given == "auto" else given

    def _tokenise(self, notes: packed.Notes, on_progress: Callable[[int], None]) -> Iterator[bytes]:
        notes |= {"cut": 0, "skipped": 0}
        seen = 0
        for path in self._files:
            try:
                for example in read_examples(path, self._format_of(path), self._settings.columns):
                    on_progress(seen := seen + 1)
                    sample, was_cut = tokens.encode(example, self._tokenizer, self.max_length)
                    if sample is None:
                        notes["skipped"] += 1
                    else:
                        notes["cut"] += was_cut
                        notes.setdefault("format", tokens.prompt_format(example, self._tokenizer))
                        yield sample.stored
            except InvalidInput as error:
                raise TrainingError(
                    f"adapter.dataset: {path.name}: {'; '.join(str(error).splitlines())}"
                ) from None


def held_out_count(asked: float | None, examples: int) -> int:
    if asked is None:
        low, high = HELD_OUT_RANGE
        return min(high, max(low, math.ceil(HELD_OUT_SHARE * examples)), examples // 10)
    count = math.ceil(asked * examples if asked < 1 else asked)
    if count >= examples:
        raise TrainingError(f"adapter.validation: would hold out all {examples} examples. Lower it.")
    return count


@lru_cache(maxsize=32)
def _permutation(count: int, seed: int) -> NDArray[np.uint32]:
    """numpy keeps this generator's numbers the same across versions, so a job resumes alike on any host."""
    order = np.arange(count, dtype=np.uint32)
    np.random.RandomState(seed).shuffle(order)
    return order


def _sha256(files: list[Path]) -> str:
    """A single file's own hash, or else the hash of theirs."""
    digests = [_file_sha256(path, path.stat().st_mtime_ns, path.stat().st_size) for path in files]
    return digests[0] if len(digests) == 1 else hashlib.sha256(" ".join(digests).encode()).hexdigest()


@cache
def _file_sha256(path: Path, *_version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@cache
def _identity(tokenizer: Any) -> str:
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    parts = [rules, tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
