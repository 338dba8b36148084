"""A fine-tune's data as the model sees it."""

import re
from typing import Literal

from pydantic import BaseModel, Field


class TextPart(BaseModel):
    text: str
    learned: bool


class RenderedExample(BaseModel):
    line: int = Field(description="Where its row starts. In Parquet, the row's number.")
    parts: list[TextPart]
    problem: str | None = Field(description="Why the row is not trained on.")
    file: str = ""
    side: Literal["chosen", "rejected"] | None = Field(None, description="In a preference pair.")
    tokens: int = 0
    learned_tokens: int = 0
    cut: bool = Field(False, description="Whether its row lost something to learn to max_length.")

    @property
    def heading(self) -> str:
        place = ", ".join(filter(None, [self.file, f"line {self.line}", self.side]))
        if self.problem:
            return f"{place}: not trained on, as it {self.problem}"
        return f"{place}: {self.tokens:,} tokens, {self.learned_tokens:,} learned{', cut' * self.cut}"


class Remark(BaseModel):
    kind: Literal["unfit", "skipped", "cut", "note"] = Field(
        description="unfit rows can't be trained on with these settings; skipped ones have nothing to learn."
    )
    text: str = Field(description="What is true of each of the rows.")
    rows: int
    places: list[str] = Field(description="Of the first few.")

    def in_words(self) -> str:
        verb = {"unfit": "Skipped", "skipped": "Skipped", "cut": "Cut", "note": "Note on"}[self.kind]
        places = ", ".join(self.places) + (", ..." if self.rows > len(self.places) else "")
        subject = f"{self.rows:,} rows ({places}): each" if self.rows > 1 else f"1 row ({places}): it"
        return f"{verb} {subject} {self.text}."


class DataPreview(BaseModel):
    examples: list[RenderedExample] = Field(description="Those of the first rows.")
    rows: int = Field(description="How many were read. The figures below are of these.")
    max_length: int
    example_count: int
    mean_tokens: int
    longest_tokens: int
    remarks: list[Remark]
    refusal: str | None = Field(None, description="Why these rows as a whole can't be trained on.")

    @property
    def summary(self) -> str:
        rows = f"{self.rows:,} row{'s' * (self.rows != 1)}"
        examples = f"{self.example_count:,} example{'s' * (self.example_count != 1)}"
        lengths = f", of {self.mean_tokens:,} tokens on average and {self.longest_tokens:,} at most"
        return f"{rows} gave {examples}{lengths if self.example_count else ''}."

    def in_words(self) -> str:
        """Lay it out for a terminal, with each learned span between ⟦ and ⟧."""
        blocks = [
            f"--- {example.heading}\n"
            + "".join(f"⟦{part.text}⟧" if part.learned else part.text for part in example.parts)
            for example in self.examples
        ]
        ending = [f"{self.summary} What is between ⟦ and ⟧ is learned."]
        ending += [remark.in_words() for remark in self.remarks]
        ending += [f"Training on these rows is refused: {self.refusal}"] if self.refusal else []
        # A row's control characters would otherwise be commands to the terminal.
        text = "\n\n".join([*(block.rstrip("\n") for block in blocks), "\n".join(ending)])
        return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], text)
