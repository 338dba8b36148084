"""Turns a request into the tokens that training would have put before its answer."""

import json
import threading
from pathlib import Path

from gpufleet.datasets import Example

from ..adapters import files
from ..adapters.base import Base
from ..adapters.data import TEMPLATE_FILE
from ..adapters.template import Unfit, read_template
from ..adapters.tokens import PLAIN, Encoder
from .errors import RequestError


class Prompter:
    def __init__(self, base: Base, max_length: int, adapter: Path | None = None) -> None:
        """Write prompts as the adapter in that folder was trained on them, or else as the base takes them."""
        summary, template = {}, None
        if adapter and (adapter / files.SUMMARY).is_file():
            summary = json.loads((adapter / files.SUMMARY).read_bytes())
        if adapter and (adapter / TEMPLATE_FILE).is_file():
            template = read_template(adapter / TEMPLATE_FILE, TEMPLATE_FILE)
        self._encoder = Encoder(base.model, base.tokenizer, max_length, template)
        self._is_plain, self._thinks = summary.get("prompt_format") == PLAIN, summary.get("thinking", False)
        self._rendering = threading.Lock()
        self.stop_ids = self._encoder.stop_ids

    def of_text(self, text: str) -> list[int]:
        return self._ids(text, False, "prompt")

    def of_chat(self, chat: Example) -> list[int]:
        if self._is_plain:
            if chat.tools or chat.template_options or any("tool_calls" in turn for turn in chat.turns):
                raise RequestError(
                    "This adapter was trained on plain text, which has no place for tools or "
                    "chat_template_kwargs. Leave them out.",
                    "chat_template_kwargs" if chat.template_options else "tools",
                )
            return self._ids("\n\n".join(turn["content"] for turn in chat.turns), False, "messages")
        try:
            with self._rendering:
                text = self._encoder.chat_prompt(chat, self._thinks)
        except Unfit as unfit:
            raise RequestError(f"The chat {unfit}.", "messages") from None
        return self._ids(text, True, "messages")

    def room_after(self, prompt: list[int], wanted: int | None) -> int:
        """Return how many tokens the answer may have. Raise if `wanted` is more."""
        room = self._encoder.max_length - len(prompt)
        if wanted and wanted > room:
            has = f"{len(prompt)} tokens, and max_tokens asks for {wanted} more"
            raise self._too_long(has, f"Lower max_tokens to {room}", "max_tokens")
        return wanted or room

    def _ids(self, text: str, as_chat: bool, param: str) -> list[int]:
        ids = self._encoder.ids_of_prompt(text, as_chat)
        if len(text) > self._encoder.max_chars:
            raise self._too_long(f"over {len(ids)} tokens ({len(text)} characters)", "Shorten it", param)
        if len(ids) >= self._encoder.max_length:
            raise self._too_long(f"{len(ids)} tokens", "Shorten it", param)
        if not ids:
            raise RequestError("The prompt is empty. Give the model some text to go on from.", param)
        return ids

    def _too_long(self, has: str, remedy: str, param: str) -> RequestError:
        return RequestError(
            f"This model's maximum context length is {self._encoder.max_length} tokens, for a prompt and its "
            f"answer. The prompt has {has}. {remedy}, or raise the server's max_length if the model allows.",
            param,
            "context_length_exceeded",
        )
