"""What passes between a request's thread and the engine: one generation, and its tokens."""

import queue
from dataclasses import dataclass, field
from typing import Protocol

from .errors import RequestError
from .parameters import Parameters
from .store import Adapter

MAX_LOADED = 8
"""How many adapters an engine holds in memory, unless the server starts with more."""


@dataclass(eq=False)
class Generation:
    prompt: list[int]
    max_tokens: int
    stop_ids: list[int]
    parameters: Parameters
    adapter: Adapter | None
    output: queue.SimpleQueue[int | RequestError] = field(default_factory=queue.SimpleQueue)
    """Unbounded, so that the engine never waits for a client."""
    tokens: list[int] = field(default_factory=list)
    is_over: bool = False
    """Set by the engine at the last token, or by the request's thread to cancel."""

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.stop_ids or len(self.tokens) >= self.max_tokens:
            self.is_over = True
        self.output.put(token)

    def fail(self, error: RequestError) -> None:
        self.is_over = True
        self.output.put(error)

    @property
    def adapter_id(self) -> int | None:
        return self.adapter.id if self.adapter else None


class Engine(Protocol):
    def load(self, adapter: Adapter) -> None:
        """Load an adapter before `run` starts, or raise `RequestError`."""

    def submit(self, generation: Generation) -> None:
        """Queue a generation, from any thread."""

    def run(self) -> None:
        """Generate until `close` is called."""

    def close(self) -> None:
        """Make `run` return, from any thread."""
