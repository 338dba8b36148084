"""A base with its loaded adapters, and one call of `generate` for a batch of rows."""

import contextlib
import itertools
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers

from ..adapters.base import Base
from . import caches
from .errors import unloadable
from .generation import Generation
from .sampling import Sampler
from .store import Adapter

_NO_ADAPTER = "__base__"


@dataclass(eq=False)
class Row:
    generation: Generation
    sampler: Sampler
    cache: caches.RowCache | None = None
    """Of all its tokens but the last."""
    joined_at: int = 0
    """How many tokens it had generated when it last joined the batch."""

    @property
    def ids(self) -> list[int]:
        return self.generation.prompt + self.generation.tokens


class Model:
    def __init__(self, base: Base, max_loaded: int) -> None:
        self._base, self.max_loaded = base, max_loaded
        # `generate` would apply the config's rules to padding too, so each row's sampler applies them.
        self._defaults = base.model.generation_config
        base.model.generation_config = transformers.GenerationConfig()
        # PEFT leaves a mixed batch's hooks on the model if an error passes through its own `generate`.
        base.model.generate = _returning_errors(base.model.generate)
        self._peft: Any = None
        self._names: OrderedDict[int, str] = OrderedDict()
        self._numbers = itertools.count()
        self._cache_name = ""
        self.keeps_caches = True
        """False once the model's cache is seen not to split. Each call then reads its rows from the start."""

    def row_for(self, generation: Generation) -> Row:
        return Row(generation, Sampler(generation, self._defaults, self._base.device))

    def load(self, adapter: Adapter, in_use: Collection[int | None] = ()) -> None:
        """Load an adapter if it is not loaded, in place of the least recently used one that is idle."""
        if adapter.id in self._names:
            self._names.move_to_end(adapter.id)
            return
        if len(self._names) >= self.max_loaded:
            del self._names[next(one for one in self._names if one not in in_use)]
            self._delete_unlisted()
        name = f"adapter_{next(self._numbers)}_"
        try:
            if self._peft is None:
                config = peft.PeftConfig.from_pretrained(str(adapter.folder))
                self._peft = peft.PeftModelForCausalLM(self._base.model, config, name)
            loaded = self._peft.load_adapter(str(adapter.folder), name, torch_device="cpu")
            if loaded.missing_keys:
                raise ValueError(f"it has no {loaded.missing_keys[0]}")
            self._names[adapter.id] = name
        except Exception as error:  # PEFT, safetensors and torch each have their own.
            raise unloadable(adapter.id, error) from None
        finally:
            self._base.model.eval()
            self._delete_unlisted()

    def generate(self, rows: Sequence[Row], most_tokens: int, should_pause: Callable[[], bool]) -> None:
        """Add tokens to the rows, which all have a cache or all have none, until `should_pause` says so."""
        texts, device = [row.ids for row in rows], self._base.device
        width, filler = max(map(len, texts)), rows[0].generation.stop_ids[0]
        pads = [width - len(text) for text in texts]
        ids = torch.tensor([[filler] * pad + text for pad, text in zip(pads, texts, strict=True)])
        mask = torch.arange(width) >= torch.tensor(pads)[:, None]
        options = {}
        if kept := [row.cache for row in rows if row.cache]:
            options[self._cache_name] = caches.joined(kept, width - 1, self._base.model.config)
        # A finished row is fed on with the others, and must not pass the model's last position.
        room = min(row.generation.max_tokens - len(row.generation.tokens) for row in rows)
        with self._answering([row.generation.adapter_id for row in rows]) as (model, names):
            made = model.generate(
                input_ids=ids.to(device),
                attention_mask=mask.long().to(device),
                max_new_tokens=min(most_tokens, room),
                do_sample=False,
                use_cache=True,
                pad_token_id=filler,
                logits_processor=transformers.LogitsProcessorList([_Picker(rows, pads)]),
                stopping_criteria=transformers.StoppingCriteriaList([_Pause(should_pause)]),
                return_dict_in_generate=True,
                **options,
                **names,
            )
        if isinstance(made, Exception):
            raise made
        # transformers renamed both the argument and the result within version 5.
        self._cache_name = "cache" if "cache" in made else "past_key_values"
        cache = made.get(self._cache_name)
        self.keeps_caches = caches.can_split(cache)
        for at, row in enumerate(rows):
            keeps = self.keeps_caches and not row.generation.is_over
            row.cache = caches.row_of(cache, at, len(row.ids) - 1) if keeps else None

    @contextlib.contextmanager
    def _answering(self, adapter_ids: list[int | None]) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the model and its options. PEFT's path for mixed batches is slower, so others avoid it."""
        names = [_NO_ADAPTER if one is None else self._names[one] for one in adapter_ids]
        if self._peft is None:
            yield self._base.model, {}
        elif len(set(names)) > 1:
            yield self._peft, {"adapter_names": names}
        elif names[0] == _NO_ADAPTER:
            with self._peft.disable_adapter():
                yield self._peft, {}
        else:
            if self._peft.active_adapter != names[0]:
                self._peft.set_adapter(names[0])
            yield self._peft, {}

    def _delete_unlisted(self) -> None:
        """Delete evicted and half-loaded adapters. PEFT needs one, so the last stays until another comes."""
        if self._names:
            self._peft.set_adapter(next(reversed(self._names.values())))
            for name in self._peft.peft_config.keys() - self._names.values():
                self._peft.delete_adapter(name)


def _returning_errors(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            return error

    return call


class _Picker(transformers.LogitsProcessor):
    """Picks each row's token and hands it out, then leaves `generate` no other choice."""

    def __init__(self, rows: Sequence[Row], pads: Sequence[int]) -> None:
        self._rows, self._pads = rows, pads

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        picked = torch.stack(
            [
                row.sampler.pick(input_ids[at : at + 1, self._pads[at] :], scores[at : at + 1])
                for at, row in enumerate(self._rows)
            ]
        )
        for row, token in zip(self._rows, picked.tolist(), strict=True):
            if not row.generation.is_over:
                row.generation.add(token)
        return torch.full_like(scores, -torch.inf).scatter_(1, picked[:, None], 0.0)


class _Pause(transformers.StoppingCriteria):
    def __init__(self, should_pause: Callable[[], bool]) -> None:
        self._should_pause = should_pause

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        return torch.full((len(input_ids),), self._should_pause(), device=input_ids.device)
