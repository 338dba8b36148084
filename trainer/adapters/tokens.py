"""Turns a row into samples: the tokens that the model reads at inference, then those that it must write."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from gpufleet.datasets import Example

from ..errors import TrainingError
from .chats import ChatRenderer, Exchange, is_learned
from .samples import Sample
from .template import THINKING, Chat, ChatTemplate, Unfit

# Part of the cache key of samples. Raise it with any change to how a row is encoded.
VERSION = 4
# No token is longer than this, so the rest of an enormous example needn't be tokenised just to be cut.
MAX_CHARS_PER_TOKEN = 64
PLAIN = "plain text"


@dataclass
class Encoded:
    """What became of one row."""

    samples: list[Sample] = field(default_factory=list)
    skipped: str = ""
    """Why it has nothing to learn."""
    cut: bool = False
    notes: list[str] = field(default_factory=list)
    thinks: bool = False


def stop_ids(model: Any, tokenizer: Any) -> list[int]:
    """List the tokens that end an answer. The first is one that `generate` stops at."""

    def listed(config: Any) -> list[int]:
        ids = getattr(config, "eos_token_id", None)
        return [one for one in (ids if isinstance(ids, list) else [ids]) if one is not None]

    own, generating = listed(tokenizer), listed(getattr(model, "generation_config", None))
    ids = [*(one for one in own if one in generating), *generating, *own, *listed(model.config)]
    # A config's default id may be an ordinary token of this tokenizer, or none at all.
    special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
    if not (stops := [one for one in dict.fromkeys(ids) if one in special]):
        raise TrainingError(
            "adapter.base_model: its tokenizer has no end-of-text token, so no answer could end. "
            "Set eos_token in its tokenizer_config.json."
        )
    return stops


class Encoder:
    def __init__(self, model: Any, tokenizer: Any, max_length: int, template: str | None = None) -> None:
        self.tokenizer, self.max_length, self._has_own_template = tokenizer, max_length, bool(template)
        self.stop_ids = stop_ids(model, tokenizer)
        self._stops = [self.text_of([one]) for one in self.stop_ids]
        self._template = ChatTemplate(tokenizer, template)
        if template:
            self._template.check_syntax()
        self._renderer = ChatRenderer(self._template, self._stops, tokenizer.bos_token)
        marked, bare = tokenizer.encode("a"), self._ids("a")
        self._opening: list[int] = marked[: marked.index(bare[0])]
        """What the tokenizer puts before plain text. A chat template writes its own."""

    def encode(self, example: Example, row: int = 0) -> Encoded:
        """Return the row's samples, or raise `Unfit`. A preference pair gives one, with its `rejected`."""
        if example.excluded:
            return Encoded(skipped=example.excluded)
        if not example.rejected:
            return self._side(example, row)
        thinks = any(self._thinks(side) for side in (example, example.rejected))
        chosen, rejected = (self._side(side, row, True, thinks) for side in (example, example.rejected))
        if why := chosen.skipped or rejected.skipped:
            return Encoded(skipped=why)
        if len(chosen.samples) > 1 or len(rejected.samples) > 1:
            raise Unfit(
                "has several answers on one side, and the chat template rewrites the earlier ones; "
                "move all but the last into the prompt"
            )
        (good,), (bad,), cut = chosen.samples, rejected.samples, chosen.cut or rejected.cut
        if good.stored == bad.stored:
            return Encoded(skipped=f"has the same chosen and rejected answer{self._within * cut}")
        pair = Sample.of(good.ids.tolist(), good.mask.tolist(), row, bad)
        return Encoded([pair], "", cut, list(dict.fromkeys(chosen.notes + rejected.notes)), thinks)

    def prompt_ids(self, text: str, as_chat: bool, thinks: bool = False) -> list[int]:
        """Return what the model reads before it answers `text`, just as in training."""
        if as_chat:
            chat = Chat([{"role": "user", "content": text}], options=THINKING if thinks else {})
            text = self._template.render(chat, awaiting_answer=True)
        return self.ids_of_prompt(text, as_chat)

    def chat_prompt(self, example: Example, thinks: bool = False) -> str:
        """Return the text that the model reads before it answers a whole chat, or raise `Unfit`."""
        chat = self._renderer.chat_of(example)
        options = {**(THINKING if thinks else {}), **chat.options}
        return self._renderer.prompt(Chat(chat.turns, chat.tools, options))

    def ids_of_prompt(self, text: str, as_chat: bool) -> list[int]:
        """Tokenise a prompt that is already rendered. Only its first `max_chars` characters are read."""
        return self._opened(self._ids(text), as_chat)

    @property
    def max_chars(self) -> int:
        return (self.max_length + 1) * MAX_CHARS_PER_TOKEN

    def prompt_format(self, example: Example) -> str:
        if not example.turns:
            return PLAIN
        if self._has_own_template:
            return "its own chat template"
        return "the model's chat template" if self._template.exists else "each turn followed by a line break"

    def text_of(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    @property
    def _within(self) -> str:
        return f" within {self.max_length:,} tokens; raise adapter.max_length"

    def _thinks(self, example: Example) -> bool:
        return bool(example.turns) and self._renderer.chat_of(example).options.get("enable_thinking") is True

    def _side(self, example: Example, row: int, of_pair: bool = False, thinks: bool = False) -> Encoded:
        encoded = Encoded()
        exchanges: Iterable[Exchange]
        if example.turns:
            chat = self._renderer.chat_of(example)
            # Both sides of a pair must have one prompt, though only one may have reasoning.
            chat = Chat(chat.turns, chat.tools, {**(THINKING if thinks else {}), **chat.options})
            exchanges, encoded.thinks = (
                self._renderer.exchanges(chat),
                chat.options.get("enable_thinking") is True,
            )
            if chat.turns[-1]["role"] != "assistant" and any(map(is_learned, chat.turns)):
                encoded.notes.append("ends with a turn that no answer follows, which is left out")
            if any(turn["role"] == "user" and not turn["content"].strip() for turn in chat.turns):
                encoded.notes.append("has an empty question")
        else:
            exchanges = [Exchange(example.prompt, self._ended(example.text))] if example.text.strip() else []
        for ids, mask in self._merged(exchanges, encoded, bool(example.turns), of_pair):
            encoded.cut |= len(ids) > self.max_length
            if any(mask[1 : self.max_length]):
                encoded.samples.append(Sample.of(ids[: self.max_length], mask[: self.max_length], row))
        if not encoded.samples:
            return Encoded(skipped=f"has no answer{self._within if encoded.cut else ' to learn'}")
        return encoded

    def _merged(
        self, exchanges: Iterable[Exchange], encoded: Encoded, as_chat: bool, of_pair: bool
    ) -> Iterator[tuple[list[int], list[bool]]]:
        """Yield the ids and mask of each sample. An exchange joins the last if its prompt goes on from it."""
        ids: list[int] = []
        mask: list[bool] = []
        for exchange in exchanges:
            encoded.notes += [note for note in exchange.notes if note not in encoded.notes]
            # DPO compares whole turns, as TRL does, and so the line break after the stop token counts.
            completion = exchange.completion + exchange.trailer * of_pair
            read, written = self._parted(exchange.prompt, completion, as_chat)
            if len(read) >= self.max_length:
                encoded.cut = True
                if exchange.may_shrink and len(read) < 8 * self.max_length:
                    continue
                break
            if read[: len(ids)] != ids:
                yield ids, mask
                mask = []
            ids, mask = read + written, [*mask, *[False] * (len(read) - len(mask)), *[True] * len(written)]
        yield ids, mask

    def _parted(self, prompt: str, completion: str, as_chat: bool) -> tuple[list[int], list[int]]:
        """Tokenise so that the prompt's tokens are those that it has at inference, with nothing after it."""
        read, whole = self._ids(prompt), self._ids(prompt + completion)
        if not read:
            whole = self._opened(whole, as_chat)
            lead = len(self._opening) if whole[: len(self._opening)] == self._opening else 0
            return whole[:lead], whole[lead:]
        written = whole[len(read) :] if whole[: len(read)] == read else self._continuation(completion)
        return self._opened(read, as_chat), written

    def _continuation(self, text: str) -> list[int]:
        """Tokenise text that goes on from other text. Alone, SentencePiece would put a space before it."""
        stop = self._stops[0]
        for anchor in (stop, "\n", f"{stop}0"):
            lead, ids = self._ids(anchor), self._ids(anchor + text)
            if ids[: len(lead)] == lead and self.text_of(ids[: len(lead) + 4]).startswith(
                self.text_of(lead) + text[:1]
            ):
                return ids[len(lead) :]
        return self._ids(text)

    def _opened(self, ids: list[int], as_chat: bool) -> list[int]:
        has_opening = (as_chat and self._template.exists) or ids[: len(self._opening)] == self._opening
        return ids if has_opening else self._opening + ids

    def _ended(self, text: str) -> str:
        return text.rstrip() if text.rstrip().endswith(tuple(self._stops)) else text + self._stops[0]

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text[: self.max_chars], add_special_tokens=False, verbose=False))
