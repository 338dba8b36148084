"""The transformers engine: decides which requests are in the batch, and changes it between tokens."""

import queue
import sys
import traceback
from collections import deque

import torch

from .errors import RequestError, server_failure
from .generation import Generation
from .model import Model, Row
from .store import Adapter

TURN_TOKENS = 128
"""In a full batch, a row that has had this many tokens gives its place to a request that has had none."""
SLICE_TOKENS = 16
"""How long each adapter runs at a time, where they can't share a batch."""
PREFILL_TOKENS = 2048
"""The most tokens, padding included, of several prompts that are read together."""


class BatchEngine:
    def __init__(self, model: Model, max_batch: int) -> None:
        self._model, self._max_batch = model, max_batch
        self._limit = max_batch
        """Lower than `max_batch` after a failure, until the server is next idle."""
        self._incoming: queue.SimpleQueue[Generation | None] = queue.SimpleQueue()
        self._waiting: deque[Row] = deque()
        self._running: list[Row] = []
        self._can_mix, self._is_closed = True, False

    def load(self, adapter: Adapter) -> None:
        self._model.load(adapter)

    def submit(self, generation: Generation) -> None:
        self._incoming.put(generation)

    def close(self) -> None:
        self._incoming.put(None)

    def run(self) -> None:
        while not self._is_closed:
            self._running = [row for row in self._running if not row.generation.is_over]
            if not (self._running or self._waiting):
                self._limit = self._max_batch
                self._receive(wait=True)
            self._receive()
            if row := self._row_to_rest():
                self._rest(row)
            self._admit()
            for rows, most_tokens in self._next_calls():
                if not self._generate(rows, most_tokens):
                    break

    def _receive(self, wait: bool = False) -> None:
        while wait or not self._incoming.empty():
            wait = False
            if generation := self._incoming.get():
                self._waiting.append(self._model.row_for(generation))
            else:
                self._is_closed = True
        self._waiting = deque(row for row in self._waiting if not row.generation.is_over)

    def _next_has_room(self) -> bool:
        if not self._waiting or len(self._running) >= self._limit:
            return False
        adapters = {row.generation.adapter_id for row in (*self._running, self._waiting[0])}
        return len(adapters - {None}) <= self._model.max_loaded

    def _row_to_rest(self) -> Row | None:
        if self._next_has_room() or all(row.generation.tokens for row in self._waiting):
            return None
        due = (row for row in self._running if len(row.generation.tokens) - row.joined_at >= TURN_TOKENS)
        return next(due, None)

    def _rest(self, row: Row) -> None:
        self._running.remove(row)
        row.cache = None
        self._waiting.append(row)

    def _admit(self) -> None:
        while self._next_has_room():
            row = self._waiting.popleft()
            try:
                if adapter := row.generation.adapter:
                    self._model.load(adapter, {one.generation.adapter_id for one in self._running})
            except RequestError as error:
                print(error, flush=True)
                row.generation.fail(error)
            else:
                row.joined_at = len(row.generation.tokens)
                self._running.append(row)
                self._receive()

    def _next_calls(self) -> list[tuple[list[Row], int]]:
        """List the next calls of `generate`, each as its rows and its most tokens."""
        unread = [row for row in self._running if not row.cache] if self._model.keeps_caches else []
        prompts = [rows for group in self._mixable(unread) for rows in _of_like_length(group)]
        going = self._mixable([row for row in self._running if row not in unread])
        if prompts:
            # The others get a token too, or a steady flow of new prompts would hold them still.
            return [(rows, 1) for rows in (*prompts, *going)]
        return [(rows, SLICE_TOKENS if len(going) > 1 else sys.maxsize) for rows in going]

    def _mixable(self, rows: list[Row]) -> list[list[Row]]:
        groups: dict[int | None, list[Row]] = {}
        for row in rows:
            groups.setdefault(None if self._can_mix else row.generation.adapter_id, []).append(row)
        return list(groups.values())

    def _should_pause(self) -> bool:
        self._receive()
        ended = [row.generation.is_over for row in self._running]
        # Without caches a pause means reading every row again, so finished rows stay while nobody waits.
        has_ended = any(ended) if self._model.keeps_caches or self._waiting else all(ended)
        return self._is_closed or has_ended or self._next_has_room() or bool(self._row_to_rest())

    def _generate(self, rows: list[Row], most_tokens: int) -> bool:
        """Run one call, and tell whether it worked. After a failure the rows go on in smaller batches."""
        try:
            self._model.generate(rows, most_tokens, self._should_pause)
            return True
        except Exception as error:
            if "CUDA error" in str(error) and not _is_out_of_memory(error):
                raise  # The process can't use the card again.
            traceback.print_exc()
            traceback.clear_frames(error.__traceback__)  # They hold the failed call's tensors.
            self._recover(rows, error)
        torch.cuda.empty_cache()
        return False

    def _recover(self, rows: list[Row], error: Exception) -> None:
        for row in self._running:
            row.cache = None
        is_mixed = len({row.generation.adapter_id for row in rows}) > 1
        if is_mixed and isinstance(error, TypeError | ValueError):
            # PEFT can't mix adapters on layers that flatten the batch, nor on most modules_to_save.
            print("These adapters can't share a batch, so they take turns from now on.", flush=True)
            self._can_mix = False
        elif len(self._running) > 1:
            self._limit = len(self._running) // 2
            print(f"Going on with batches of {self._limit}.", flush=True)
            while len(self._running) > self._limit:
                self._waiting.appendleft(self._running.pop())
        elif _is_out_of_memory(error):
            message = "The model server ran out of memory on this request. Shorten it, or give the job more."
            rows[0].generation.fail(RequestError(message, code="out_of_memory", status=500))
        else:
            rows[0].generation.fail(server_failure(error))


def _of_like_length(rows: list[Row]) -> list[list[Row]]:
    """Group prompts so that no group is large, and none is mostly padding."""
    groups: list[list[Row]] = []
    for row in sorted(rows, key=lambda row: len(row.ids)):
        last, width = groups[-1] if groups else [], len(row.ids)
        if last and width * (len(last) + 1) <= PREFILL_TOKENS and width <= 2 * len(last[0].ids) + 32:
            last.append(row)
        else:
            groups.append([row])
    return groups


def _is_out_of_memory(error: Exception) -> bool:
    said = str(error)
    is_typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return is_typed or "can't allocate memory" in said or "out of memory" in said
