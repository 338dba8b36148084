"""DPO's reference model, and a cache of its log-odds for each pair."""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpufleet.trainer_config import TrainerConfig

from . import files
from .base import Base
from .lora import Lora
from .objectives import Dpo, Row
from .scoring import Scorer
from .targets import Targets

# At about 170 bytes each. A pair that has dropped out costs one more forward pass.
MAX_CACHED_PAIRS = 200_000


def dpo_of(config: TrainerConfig, base: Base) -> Dpo | None:
    """Return a DPO job's objective. As in TRL, the reference is the model that training begins from."""
    settings = config.settings
    if settings.method != "dpo":
        return None
    if not config.start_from:
        return Dpo(settings.beta, Lora(base, settings, Targets()).requires_grad_(False), b"")
    start = Lora(base, settings).requires_grad_(False)
    files.load_into(start, config.start_from)
    with (config.start_from / files.WEIGHTS).open("rb") as file:
        key = hashlib.file_digest(file, "sha256").digest() + repr(settings.scale).encode()
    return Dpo(settings.beta, start, key)


class References:
    """A cache shared by all adapters of a base, so that a sweep scores each pair once."""

    def __init__(self, scorer: Scorer, capacity: int = MAX_CACHED_PAIRS) -> None:
        self._scorer, self._capacity = scorer, capacity
        self._log_odds: OrderedDict[bytes, float] = OrderedDict()

    def fill_in(self, rows: Sequence[Row]) -> list[Row]:
        """Give the pairs of one pass their `reference_log_odds`, in passes that are no larger than it."""
        keys = [_key(row.dpo, row) if row.dpo else None for row in rows]
        missing: dict[bytes, dict[bytes, Row]] = defaultdict(dict)
        references: dict[bytes, Lora] = {}
        for row, key in zip(rows, keys, strict=True):
            if row.dpo and key and key not in self._log_odds:
                reference = references.setdefault(row.dpo.reference_key, row.dpo.reference)
                missing[row.dpo.reference_key][key] = replace(row, lora=reference)
        for pairs in missing.values():
            self._log_odds.update(zip(pairs, self._scorer.log_odds(list(pairs.values())), strict=True))
        filled = [
            replace(row, reference_log_odds=self._log_odds[key]) if key else row
            for row, key in zip(rows, keys, strict=True)
        ]
        for key in filter(None, keys):
            self._log_odds.move_to_end(key)
        while len(self._log_odds) > self._capacity:
            self._log_odds.popitem(last=False)
        return filled


def _key(dpo: Dpo, row: Row) -> bytes:
    return hashlib.blake2b(dpo.reference_key + row.sample.stored, digest_size=16).digest()
