"""Starts an engine over a base in the layout that its settings and memory call for."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from gpufleet.adapter_spec import AdapterSpec

from ..errors import TrainingError
from ..parallel.rank_info import read_rank_info, visible_cards
from .base import Base, choose_device
from .engine import Engine
from .job_handles import JobHandle
from .offload.choosing import load_to_fit


@dataclass(frozen=True)
class Resources:
    """What the process was given, where that is limited."""

    vram_mb: int | None = None
    ram_mb: int | None = None
    cards: int | None = None
    """Of this node, to shard over. By default, all that it sees."""


@contextlib.contextmanager
def engine_for(
    settings: AdapterSpec, outline: Base, given: Resources, jobs: Sequence[JobHandle] = ()
) -> Iterator[Engine]:
    """Yield an engine. `jobs` are its first, whose data may be shorter than their settings allow."""
    device = choose_device()
    limit_mb = given.vram_mb if device.type == "cuda" else given.ram_mb
    if settings.shard is not True:
        longest = max((job.data.longest for job in jobs if job.data), default=None)
        base = load_to_fit(settings, outline, device, given.vram_mb, given.ram_mb, longest)
        yield Engine(base, settings.schedule, limit_mb)
        return
    # Only here, as FSDP takes a while to import.
    from .offload.ranks import Ranks
    from .offload.sharded_passes import LeadScorer
    from .offload.sharding import load_sharded

    on_cards = torch.cuda.device_count() if device.type == "cuda" else 0
    info = read_rank_info(given.cards or on_cards or len(visible_cards()))
    if info.nodes * info.per_node < 2 or 0 < on_cards < info.per_node:
        raise TrainingError(
            f"adapter.shard: it needs {max(2, info.per_node)} cards here, and has {max(on_cards, 1)}. "
            "Give it more with resources.gpus, or use offload in its place."
        )
    limit_mb = limit_mb // info.per_node if limit_mb and device.type == "cpu" else limit_mb
    with tempfile.TemporaryDirectory() as folder:
        ranks = Ranks(info, settings, str(Path(folder, "store")), limit_mb)
        try:
            base = load_sharded(settings, outline, ranks, limit_mb)
        except RuntimeError as error:
            raise ranks.explain(error) from error
        scorer = LeadScorer(base, ranks)
        yield (engine := Engine(base, settings.schedule, limit_mb, scorer))
        if not scorer.failure:
            ranks.leave(engine.exit_code)
        ranks.end()
