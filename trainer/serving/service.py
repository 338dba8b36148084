"""Takes a request from its parameters to its answer's text, whichever engine generates it."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .errors import RequestError
from .generation import Engine, Generation
from .parameters import ChatParameters, TextParameters
from .prompts import Prompter
from .store import AdapterStore
from .text import Cutter, Detokenizer, special_ids
from .tool_calls import MARKERS, Call, CallReader

MAX_WAITING = 128
TEXT_MAX_TOKENS = 16
"""OpenAI's default for a text completion."""
_CHECK_CLIENT_S = 0.25


class Answer:
    def __init__(self, generation: Generation, detokenizer: Detokenizer, reader: CallReader | None) -> None:
        self._generation, self._detokenizer, self._reader = generation, detokenizer, reader
        self._tokens: list[int] = []
        self.finish_reason = "stop"
        self.calls: list[Call] = []

    def pieces(self, has_left: Callable[[], bool]) -> Iterator[str]:
        """Yield the content, a piece for each token and perhaps empty. The other fields are then final."""
        if not self._reader:
            yield from self._text(has_left)
            return
        yield from map(self._reader.add, self._text(has_left))
        rest, calls = self._reader.finish(self._generation.prompt, self._tokens)
        asked = self._generation.parameters
        self.calls = calls if isinstance(asked, ChatParameters) and asked.parallel_tool_calls else calls[:1]
        if calls and self.finish_reason == "stop":
            self.finish_reason = "tool_calls"
        yield rest

    def usage(self) -> dict[str, int]:
        read, written = len(self._generation.prompt), len(self._tokens)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    def _text(self, has_left: Callable[[], bool]) -> Iterator[str]:
        generation, stops = self._generation, Cutter(self._generation.parameters.stop)
        while len(self._tokens) < generation.max_tokens:
            self._tokens.append(token := self._next_token(has_left))
            if token in generation.stop_ids:
                break
            yield stops.add(self._detokenizer.add(token))
            if stops.has_cut:
                return
        else:
            self.finish_reason = "length"
        last = stops.add(self._detokenizer.rest())
        if stops.has_cut:
            self.finish_reason = "stop"
        yield last if stops.has_cut else last + stops.held

    def _next_token(self, has_left: Callable[[], bool]) -> int:
        while not has_left():
            with contextlib.suppress(queue.Empty):
                token = self._generation.output.get(timeout=_CHECK_CLIENT_S)
                if isinstance(token, RequestError):
                    raise token
                return token
        raise ConnectionAbortedError


class Service:
    def __init__(
        self, engine: Engine, store: AdapterStore, tokenizer: Any, prompter: Prompter, max_batch: int
    ) -> None:
        """`prompter` is the base's own."""
        self.engine, self._store, self.tokenizer, self._prompter = engine, store, tokenizer, prompter
        self._most_requests = max_batch + MAX_WAITING
        self._places = threading.Semaphore(self._most_requests)
        self._special = special_ids(tokenizer)
        markers = {n for n, token in tokenizer.added_tokens_decoder.items() if token.content in MARKERS}
        self._special_but_markers = self._special - markers

    @contextlib.contextmanager
    def answering(self, asked: ChatParameters | TextParameters, adapter_id: int | None) -> Iterator[Answer]:
        """Start a generation, which is cancelled when the block ends."""
        if not self._places.acquire(blocking=False):
            message = f"The model server already has {self._most_requests} requests. Try again shortly."
            raise RequestError(message, code="queue_full", status=429)
        with contextlib.ExitStack() as stack:
            stack.callback(self._places.release)
            adapter = None if adapter_id is None else stack.enter_context(self._store.using(adapter_id))
            prompter, reader = adapter.prompter if adapter else self._prompter, None
            if isinstance(asked, ChatParameters):
                prompt = prompter.of_chat(chat := asked.example())
                max_tokens = prompter.room_after(prompt, asked.token_limit)
                reader = CallReader(self.tokenizer, chat.tools) if chat.tools else None
            else:
                prompt = prompter.of_text(asked.prompt)
                max_tokens = min(
                    prompter.room_after(prompt, asked.token_limit), asked.token_limit or TEXT_MAX_TOKENS
                )
            hidden = self._special_but_markers if reader else self._special
            detokenizer = Detokenizer(self.tokenizer, hidden, isinstance(asked, TextParameters))
            generation = Generation(prompt, max_tokens, prompter.stop_ids, asked, adapter)
            self.engine.submit(generation)
            try:
                yield Answer(generation, detokenizer, reader)
            finally:
                generation.is_over = True
