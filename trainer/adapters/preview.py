"""Renders a job's first rows as the model will see them."""

import os
from collections.abc import Iterator
from itertools import groupby, islice
from typing import Literal

from gpufleet.schemas import DataPreview, RenderedExample, TextPart
from gpufleet.trainer_config import TrainerConfig

from ..errors import TrainingError
from .base import Base
from .data import Data, template_of
from .rows import Outcome, Rows
from .samples import Sample
from .tokens import Encoder

# A job's page shows this many rows, and fewer if their text would pass the bound.
ROWS_ON_A_PAGE, CHARS_ON_A_PAGE = 20, 500_000


def preview(config: TrainerConfig, base: Base, count: int) -> DataPreview:
    """Render the first `count` rows, and count what becomes of them."""
    settings, max_length = config.settings, base.max_length(config.settings)
    template = template_of(settings, config.folder, config.file_names, config.start_from)
    encoder = Encoder(base.model, base.tokenizer, max_length, template)
    rows = Rows(settings, config.folder, config.file_names)
    examples: list[RenderedExample] = []
    lengths: list[int] = []
    refusal = None
    try:
        for outcome in islice(rows.outcomes(encoder), count):
            examples += _rendered(outcome, encoder)
            lengths += [max(len(one), len(one.rejected or ())) for one in outcome.encoded.samples]
        rows.check()
    except TrainingError as error:
        refusal = str(error)
    return DataPreview(
        examples=examples,
        rows=rows.tally.rows,
        max_length=max_length,
        example_count=len(lengths),
        mean_tokens=round(sum(lengths) / max(1, len(lengths))),
        longest_tokens=max(lengths, default=0),
        remarks=rows.tally.remarks,
        refusal=refusal,
    )


def save_page_preview(config: TrainerConfig, base: Base, outcome: Data | TrainingError) -> None:
    """Write the config's preview file: the first rows, with the figures or the refusal of the whole data."""
    if not config.preview:
        return
    shown, chars = preview(config, base, ROWS_ON_A_PAGE), 0
    shown.examples = [
        example
        for example in shown.examples
        if (chars := chars + sum(len(part.text) for part in example.parts)) <= CHARS_ON_A_PAGE
    ]
    shown.refusal = str(outcome) if isinstance(outcome, TrainingError) else None
    if isinstance(outcome, Data):
        counts, shown.remarks = outcome.counts, outcome.remarks
        shown.rows, shown.example_count = counts["rows"], counts["samples"]
        shown.mean_tokens, shown.longest_tokens = (
            round(counts["tokens"] / counts["samples"]),
            counts["longest"],
        )
    partial = config.preview.with_name(f".{config.preview.name}.{os.getpid()}")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(shown.model_dump_json(), encoding="utf-8")
    partial.replace(config.preview)


def _rendered(outcome: Outcome, encoder: Encoder) -> Iterator[RenderedExample]:
    row = RenderedExample(
        line=outcome.place.line, file=outcome.file, parts=[], problem=outcome.problem or None
    )
    if outcome.problem:
        yield row
    for sample in outcome.encoded.samples:
        sides: list[tuple[Literal["chosen", "rejected"] | None, Sample]] = [(None, sample)]
        for side, one in [("chosen", sample), ("rejected", sample.rejected)] if sample.rejected else sides:
            about = {
                "side": side,
                "tokens": len(one),
                "learned_tokens": one.scored,
                "cut": outcome.encoded.cut,
            }
            yield row.model_copy(update={"parts": parts_of(one, encoder), **about})


def parts_of(sample: Sample, encoder: Encoder) -> list[TextPart]:
    """Decode the very tokens that are trained on. A run alone would lose SentencePiece's leading space."""
    ids, parts, end, before = sample.ids.tolist(), [], 0, ""
    for learned, run in groupby(sample.mask.tolist()):
        end += len(list(run))
        text = encoder.text_of(ids[:end])
        parts.append(TextPart(text=text[len(before) :], learned=learned))
        before = text
    return parts
