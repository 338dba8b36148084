"""Turns an answer's tokens into pieces of text that are final: whole characters, and no stop string."""

from collections.abc import Collection, Sequence
from typing import Any


class Detokenizer:
    def __init__(self, tokenizer: Any, hidden: Collection[int], continues_text: bool) -> None:
        """Leave out the `hidden` tokens. With `continues_text`, a space that opens the answer is kept."""
        self._tokenizer, self._hidden = tokenizer, hidden
        # SentencePiece drops the space before a first token, so new tokens are decoded after earlier ones.
        self._before: list[int] = tokenizer.encode("a", add_special_tokens=False) if continues_text else []
        self._new: list[int] = []

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        self._new.append(token)
        text = self.rest()
        if not text or text.endswith("\ufffd"):
            return ""
        self._before, self._new = self._new, []
        return text

    def rest(self) -> str:
        """Return the text that is held back, as its last character is incomplete."""
        return self._decode(self._before + self._new)[len(self._decode(self._before)) :]

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))


class Cutter:
    """Passes text on up to the first of some strings, and holds back what may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self.held = ""
        """Once `has_cut`, the string that was found and all that came after it."""
        self.has_cut = False

    def add(self, piece: str) -> str:
        text = self.held + piece
        if self.has_cut:
            end = 0
        elif found := [text.index(one) for one in self._strings if one in text]:
            end, self.has_cut = min(found), True
        else:
            starts = (at for at in range(len(text)) if any(s.startswith(text[at:]) for s in self._strings))
            end = next(starts, len(text))
        self.held = text[end:]
        return text[:end]


def special_ids(tokenizer: Any) -> set[int]:
    added = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added.union(tokenizer.all_special_ids)
