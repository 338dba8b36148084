"""Chooses the engine, loads the base and the listed adapters into it, and builds the service around it."""

import gc
import importlib.util
import json
import traceback
from functools import partial
from pathlib import Path

import torch

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.connection import Connection
from gpufleet.service_spec import ModelServerSpec

from ..adapters import files
from ..adapters.base import Base, choose_device, dtype_of, load_base, load_outline
from ..adapters.token_budget import keep_within
from ..errors import TrainingError
from .batching import BatchEngine
from .errors import RequestError
from .generation import MAX_LOADED, Engine
from .model import Model
from .prompts import Prompter
from .service import Service
from .store import AdapterStore
from .vllm_engine import VllmEngine


def load_service(
    spec: ModelServerSpec, connection: Connection, folder: Path, vram_mb: int | None = None
) -> Service:
    """Return a service that is ready once its engine runs. Adapters are unpacked into `folder`."""
    shared = spec.model_dump(include={"base_model", "revision", "precision", "quantize", "max_length"})
    settings, device = AdapterSpec(dataset="none", **shared), choose_device()
    tries_vllm = _tries_vllm(spec, device)
    base = load_outline(settings) if tries_vllm else _load_base(settings, device, vram_mb)
    prompter_for = partial(Prompter, base, base.max_length(settings))
    store, prompter = AdapterStore(connection, folder, prompter_for), prompter_for()
    try:
        engine: Engine | None = None
        if tries_vllm:
            engine = _start_vllm(spec, base, base.max_length(settings), store, vram_mb)
        if not engine:
            loaded = _load_base(settings, device, vram_mb) if tries_vllm else base
            engine = BatchEngine(Model(loaded, max(MAX_LOADED, len(spec.adapters))), spec.max_batch)
        for adapter_id in spec.adapters:
            with store.using(adapter_id) as adapter:
                engine.load(adapter)
    except RequestError as error:
        raise TrainingError(str(error)) from None
    name = "vLLM" if isinstance(engine, VllmEngine) else "transformers"
    print(f"Loaded {spec.base_model} on {device.type}, with {name}.", flush=True)
    return Service(engine, store, base.tokenizer, prompter, spec.max_batch)


def _load_base(settings: AdapterSpec, device: torch.device, vram_mb: int | None) -> Base:
    keep_within(vram_mb, device)
    return load_base(settings, device)


def _tries_vllm(spec: ModelServerSpec, device: torch.device) -> bool:
    is_possible = device.type == "cuda" and importlib.util.find_spec("vllm")
    if spec.engine == "vllm" and not is_possible:
        raise TrainingError("engine: vllm needs a card, and vLLM installed on this host. Use engine: auto.")
    if spec.engine == "transformers" or not is_possible:
        return False
    if spec.quantize != "none" or dtype_of(spec.precision, device) != torch.bfloat16:
        print("vLLM is used for bf16 only, so transformers generates.", flush=True)
        return False
    return True


def _start_vllm(
    spec: ModelServerSpec, outline: Base, max_length: int, store: AdapterStore, vram_mb: int | None
) -> VllmEngine | None:
    """Return the engine, or None if transformers must generate in its place."""
    configs = []
    for adapter_id in spec.adapters:
        with store.using(adapter_id) as adapter:
            configs.append(json.loads((adapter.folder / files.CONFIG).read_bytes()))
    if any(config.get("modules_to_save") for config in configs):
        print("vLLM can't load modules_to_save, so transformers generates.", flush=True)
        return None
    try:
        return VllmEngine(spec, outline, max_length, max((one["r"] for one in configs), default=0), vram_mb)
    except Exception as error:  # It may not know the architecture, or may need more memory.
        traceback.print_exc()
        if spec.engine == "vllm":
            raise TrainingError(f"vLLM can't start ({error!s:.300}). Use engine: transformers.") from None
    print("vLLM can't start, so transformers generates.", flush=True)
    gc.collect()
    torch.cuda.empty_cache()
    return None
