"""Loads the base and the listed adapters into an engine, and builds the service around it."""

from functools import partial
from pathlib import Path

import torch

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.connection import Connection
from gpufleet.service_spec import ModelServerSpec

from ..adapters.base import choose_device, load_base
from ..adapters.token_budget import keep_within
from ..errors import TrainingError
from .batching import BatchEngine
from .errors import RequestError
from .generation import MAX_LOADED, Engine
from .model import Model
from .prompts import Prompter
from .service import Service
from .store import AdapterStore


def load_service(
    spec: ModelServerSpec, connection: Connection, folder: Path, vram_mb: int | None = None
) -> Service:
    """Return a service that is ready once its engine runs. Adapters are unpacked into `folder`."""
    shared = spec.model_dump(include={"base_model", "revision", "precision", "quantize"})
    settings = AdapterSpec(dataset="none", **shared).model_copy(update={"max_length": spec.max_length})
    device: torch.device = choose_device()
    keep_within(vram_mb, device)
    base = load_base(settings, device)
    prompter_for = partial(Prompter, base, base.max_length(settings))
    store, prompter = AdapterStore(connection, folder, prompter_for), prompter_for()
    engine: Engine = BatchEngine(Model(base, max(MAX_LOADED, len(spec.adapters))), spec.max_batch)
    try:
        for adapter_id in spec.adapters:
            with store.using(adapter_id) as adapter:
                engine.load(adapter)
    except RequestError as error:
        raise TrainingError(str(error)) from None
    return Service(engine, store, base.tokenizer, prompter, spec.max_batch)
