"""An adapter's samples: tokenised once, split for validation, and drawn in a seeded order."""

import copy
import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.schemas import Remark
from gpufleet.trainer_config import TrainerConfig

from ..errors import TrainingError
from ..store import packed
from . import tokens
from .base import Base
from .rows import Rows
from .samples import Sample
from .template import read_template

HELD_OUT_SHARE = 0.02
HELD_OUT_RANGE = (8, 256)
# The name that transformers saves a tokenizer's template under.
TEMPLATE_FILE = "chat_template.jinja"


def template_of(
    settings: AdapterSpec, folder: Path, file_names: Mapping[str, str], start_from: Path | None
) -> str | None:
    """Read the job's own chat template, or else that of the adapter that it goes on from."""
    if settings.chat_template:
        path = folder / Path(settings.chat_template).expanduser()
        return read_template(path, file_names.get(str(path), path.name))
    if start_from and (start_from / TEMPLATE_FILE).is_file():
        return read_template(start_from / TEMPLATE_FILE, TEMPLATE_FILE)
    return None


class Data:
    def __init__(
        self,
        settings: AdapterSpec,
        folder: Path,
        base: Base,
        on_progress: Callable[[int], None] = lambda _: None,
        file_names: Mapping[str, str] | None = None,
        start_from: Path | None = None,
    ) -> None:
        """Tokenise and split the data. `on_progress` gets the number of rows read, and may raise to stop."""
        self._settings, self._on_progress, file_names = settings, on_progress, file_names or {}
        self.max_length = base.max_length(settings)
        self._template = template_of(settings, folder, file_names, start_from)
        self._encoder = tokens.Encoder(base.model, base.tokenizer, self.max_length, self._template)
        rows = Rows(settings, folder, file_names)
        self.sha256, self._store = rows.sha256, self._cached(rows)
        self.hashes = [self.sha256]
        """The hashes of the files that training depends on."""
        self._validation, self._held_out = self._store, np.empty(0, np.int64)
        if settings.has_own_validation:
            rows = Rows(settings, folder, file_names, for_validation=True)
            self._validation = self._cached(rows)
            self.hashes.append(rows.sha256)
        else:
            self._held_out = self._rows_to_hold_out()
        if settings.chat_template and self._template:
            self.hashes.append(hashlib.sha256(self._template.encode()).hexdigest())
        self.examples = len(self._store) - len(self._held_out)

    @classmethod
    def of(
        cls, config: TrainerConfig, base: Base, on_progress: Callable[[int], None] = lambda _: None
    ) -> "Data":
        return cls(config.settings, config.folder, base, on_progress, config.file_names, config.start_from)

    def held_out(self) -> list[Sample]:
        own = self._settings.has_own_validation
        indices = range(len(self._validation)) if own else self._held_out.tolist()
        return [Sample(self._validation[index]) for index in indices]

    @property
    def held_out_count(self) -> int:
        return len(self._validation if self._settings.has_own_validation else self._held_out)

    @cached_property
    def longest(self) -> int:
        """Return a length in tokens that no example exceeds. For a pair it is that of both sides, at most."""
        stored = max(one.longest_bytes for one in (self._store, self._validation))
        # A sample is stored as its tokens and two more numbers, of four bytes each.
        return max(2, min(self.max_length, stored // 4 - 2))

    @property
    def counts(self) -> packed.Notes:
        """Return the counts made while the training rows were read."""
        return self._store.notes

    @property
    def remarks(self) -> list[Remark]:
        remarks = [Remark(**one) for one in self.counts["remarks"]]
        for one in self._validation.notes["remarks"] if self._settings.has_own_validation else []:
            remarks.append(Remark(**one | {"places": [f"validation {place}" for place in one["places"]]}))
        return remarks

    def __len__(self) -> int:
        return self.examples

    def __getitem__(self, number: int) -> bytes:
        return self.sample(number).stored

    def facts(self) -> dict[str, Any]:
        return {
            "examples": self.examples,
            "examples_held_out": self.held_out_count,
            "examples_cut": self.counts["cut"],
            "examples_skipped": self.counts["skipped"],
            "data_sha256": self.sha256,
            "prompt_format": self.counts["format"],
            **({"thinking": True} if 2 * self.counts["thinking"] >= self.counts["kept"] else {}),
            **({"data_remarks": [one.in_words() for one in self.remarks]} if self.remarks else {}),
        }

    def in_words(self) -> str:
        counts = self.counts
        summary = (
            f"{self.examples:,} examples to train on and {self.held_out_count:,} held out, from "
            f"{counts['rows']:,} rows; {counts['cut']:,} cut to {self.max_length} tokens; "
            f"{counts['skipped']:,} skipped"
        )
        return "\n".join([summary, *(remark.in_words() for remark in self.remarks)])

    def save_template(self, out: Path) -> None:
        """Save a tokenizer with the job's own chat template, so that the adapter's folder loads as one."""
        if self._template:
            tokenizer = copy.deepcopy(self._encoder.tokenizer)
            tokenizer.chat_template = self._template
            tokenizer.save_pretrained(out)

    def sample(self, number: int) -> Sample:
        """Return one of the `examples` that are not held out."""
        skipped = np.searchsorted(self._held_out - np.arange(len(self._held_out)), number, side="right")
        return Sample(self._store[number + int(skipped)])

    def numbers(self, step: int, size: int | None = None) -> list[int]:
        """List the samples of a step, counted from 0. An epoch is a permutation seeded by `seed + epoch`."""
        size = size or self._settings.samples_per_step
        epoch, at = divmod(step, math.ceil(self.examples / size))
        order = _permutation(self.examples, self._settings.seed + epoch)
        return list(map(int, order[at * size : (at + 1) * size]))

    def _rows_to_hold_out(self) -> NDArray[np.int64]:
        """Choose the samples of whole rows, as those of one chat hold each other's answers.

        The choice doesn't depend on the job's seed, so that a sweep's losses can be compared.
        """
        store, chosen = self._store, set[int]()
        count = held_out_count(self._settings.validation, len(store))
        for drawn in map(int, _permutation(len(store), 2**32 - 1)):
            if len(chosen) >= count:
                break
            row = Sample(store[drawn]).row
            for way in (range(drawn, len(store)), range(drawn - 1, -1, -1)):
                for index in way:
                    if Sample(store[index]).row != row:
                        break
                    chosen.add(index)
        if len(chosen) == len(store):
            if self._settings.validation is not None:
                raise TrainingError(_ALL_HELD_OUT.format(len(store)))
            chosen.clear()
        return np.array(sorted(chosen), np.int64)

    def _cached(self, rows: Rows) -> packed.Packed:
        encoder = self._encoder
        model = [_identity(encoder.tokenizer), self._template, encoder.stop_ids, self.max_length]
        return packed.cached([rows.key, *model, tokens.VERSION], lambda notes: self._tokenise(rows, notes))

    def _tokenise(self, rows: Rows, notes: packed.Notes) -> Iterator[bytes]:
        notes |= dict.fromkeys(("kept", "thinking", "samples", "tokens", "longest"), 0)
        for outcome in rows.outcomes(self._encoder):
            self._on_progress(rows.tally.rows)
            if outcome.encoded.samples:
                notes.setdefault("format", outcome.prompt_format)
                notes["kept"] += 1
                notes["samples"] += len(outcome.encoded.samples)
                notes["thinking"] += outcome.encoded.thinks
            for sample in outcome.encoded.samples:
                length = max(len(sample), len(sample.rejected or ()))
                notes["tokens"], notes["longest"] = notes["tokens"] + length, max(notes["longest"], length)
                yield sample.stored
        rows.check()
        tally = rows.tally
        notes |= {"rows": tally.rows, "cut": tally.count("cut"), "skipped": tally.count("unfit", "skipped")}
        notes["remarks"] = [remark.model_dump() for remark in tally.remarks]


_ALL_HELD_OUT = "adapter.validation: would hold out all {} examples. Lower it."


def held_out_count(asked: float | None, examples: int) -> int:
    if asked is None:
        low, high = HELD_OUT_RANGE
        return min(high, max(low, math.ceil(HELD_OUT_SHARE * examples)), examples // 10)
    count = math.ceil(asked * examples if asked < 1 else asked)
    if count >= examples:
        raise TrainingError(_ALL_HELD_OUT.format(examples))
    return count


@lru_cache(maxsize=32)
def _permutation(count: int, seed: int) -> NDArray[np.uint32]:
    """Return a seeded permutation that is the same in every numpy version, and so on every host."""
    order = np.arange(count, dtype=np.uint32)
    np.random.RandomState(seed).shuffle(order)
    return order


@lru_cache(maxsize=4)
def _identity(tokenizer: Any) -> str:
    rules = (
        tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    )
    parts = [rules, tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
