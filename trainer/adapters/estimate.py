"""Estimates an adapter's memory from one training step on tensors that have shapes and no data.

python -m trainer.adapters.estimate < QUESTIONS    (a JSON list in; one JSON answer a line out)
"""

import gc
import sys
from typing import Any
from unittest import mock

import torch
import transformers
from pydantic import TypeAdapter
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import Answer, Question
from gpufleet.units import MIB

from ..errors import TrainingError
from . import attention, quantization
from .architectures import read_config
from .base import Base, dtype_of, reading
from .lora import Lora
from .memory_tracker import MemoryTracker, bytes_of
from .objectives import Dpo, Row
from .offload import layout
from .offload.stored import replace_tensors
from .samples import Sample
from .scoring import LOGIT_CHUNK, Scorer
from .targets import choose

_CPU = torch.device("cpu")


def estimate(question: Question, also_recomputed: bool = True) -> Answer:
    """Estimate memory with fake CPU tensors. Fake ones on a GPU would take a CUDA context there."""
    settings = question.as_settings()
    with reading(settings) as options, torch.device("meta"):
        config = read_config(settings.base_model, options)
        saved_dtype = config.dtype or torch.float32
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype_of(settings.precision, _CPU)
        )
    targets, parts = choose(model, settings), _parts_of(model, settings)
    attention.choose_kernels(model, question.device)
    # Unable to read fake positions, the library would assume packed rows, and build masks that no run needs.
    unpacked = mock.patch("transformers.masking_utils.find_packed_sequence_indices", return_value=None)
    grouped = _GroupedProducts()  # type: ignore[no-untyped-call]
    with unpacked, FakeTensorMode(allow_non_fake_inputs=True), grouped:
        replace_tensors(model, lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
        base = Base(model, None, settings.gradient_checkpointing)
        lora, scorer = Lora(base, settings, targets), Scorer(base, LOGIT_CHUNK[question.device])
        length = base.max_length(settings)
        # The reference's pass keeps no activations, so it is never the peak.
        dpo = Dpo(settings.beta, lora, b"") if settings.method == "dpo" else None
        rows = [
            Row(lora, _longest_sample(n, length, bool(dpo)), 1, dpo=dpo) for n in range(settings.batch_size)
        ]
        with MemoryTracker() as tracker:
            scorer.score(rows, train=True)
        recomputed = tracker
        # For a small model a second trace is not worth its seconds, since it won't be streamed or sharded.
        is_large = also_recomputed and parts and model.get_memory_footprint() > 1024 * MIB
        if is_large and base.can_recompute and not base.recomputes:
            base.recomputes = True
            lora.zero_grad()
            with MemoryTracker() as recomputed:
                scorer.score(rows, train=True)
        weights = bytes_of([*model.parameters(), *model.buffers()])
        adapter, whole = bytes_of(lora.parameters()), bytes_of(lora.whole.parameters())
    # Weights and AdamW's two moments stay, and under DPO there is room for a frozen copy as the reference.
    # The gradients come at a pass's end, when its peak is over. Those of whole modules are large, and wait
    # through the step's later passes.
    kept, passing = (4 if dpo else 3) * adapter + whole, float(tracker.peak)
    saved, asked = quantization.saved_in(config), quantization.asked_for(settings, config, base.dtype)
    download = float(sum(each.numel() for each in model.parameters()) * saved_dtype.itemsize)
    if quantized := saved or (asked and asked.to_dict()):
        sizes = [
            one.inputs * one.outputs for one in base.layers if not quantization.skips(quantized, one.name)
        ]
        each = quantization.bytes_per_weight(quantized)
        weights -= int(sum(sizes) * (base.dtype.itemsize - each))
        download -= sum(sizes) * (saved_dtype.itemsize - each) if saved else 0
        passing += max(sizes, default=0) * base.dtype.itemsize
    if question.device == "cuda" and base.dtype != torch.bfloat16:
        # On cards from before bf16, the experts' backward pass makes a gradient of their frozen weights.
        passing += max((one.nbytes for one in model.parameters() if one.ndim == 3), default=0)
    return Answer(
        weights_mb=weights / MIB,
        adapter_mb=kept / MIB,
        activations_mb=passing / MIB,
        download_mb=download / MIB,
        cache_mb_per_token=_cached_per_token(config.get_text_config()) * base.dtype.itemsize / MIB,
        recomputed_mb=(passing - tracker.peak + recomputed.peak) / MIB if parts else 0,
        **parts,
    )


def _parts_of(model: Any, settings: AdapterSpec) -> dict[str, Any]:
    """Return the sizes that streaming and sharding go by. A quantized base can do neither."""
    if settings.quantize != "none" or getattr(model.config, "quantization_config", None):
        return {}
    large, total = layout.streamable(model), model.get_memory_footprint()
    units = [sum(one.nbytes for one in unit.parameters()) for unit in layout.units(model)]
    routed = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    shares = {
        one: routed / len(one) if one.ndim == 3 and routed else 1
        for one in large.keys() - layout.looked_up(model)
    }
    return {
        "window_mb": layout.least_window_bytes(model) / MIB,
        "unstreamed_mb": (total - sum(one.nbytes for one in large)) / MIB,
        "block_mb": max(units, default=0) / MIB,
        "head_mb": (total - sum(units)) / MIB,
        "active_weights": sum(one.numel() * share for one, share in shares.items()),
    }


class _GroupedProducts(TorchDispatchMode):
    """Gives the shape of the experts' product with their rows. torch's own rule is for bf16 only."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):
            return args[0].new_empty(len(args[0]), args[1].shape[-1])
        return func(*args, **(kwargs or {}))


def _cached_per_token(config: Any) -> int:
    """Count the keys and values of one token, in all layers. 0 for a model without the usual attention."""
    if not isinstance(heads := getattr(config, "num_attention_heads", None), int):
        return 0
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    shared_heads = getattr(config, "num_key_value_heads", None)
    return int(
        2 * config.num_hidden_layers * (shared_heads if isinstance(shared_heads, int) else heads) * width
    )


def _longest_sample(number: int, length: int, is_pair: bool) -> Sample:
    """Return a sample that has no opening in common with another, and all of whose tokens are scored."""
    rejected = Sample.of([2 * number + 1] * length, [True] * length) if is_pair else None
    return Sample.of([2 * number] * length, [True] * length, rejected=rejected)


def main() -> None:
    gc.freeze()
    for question in TypeAdapter(list[Question]).validate_json(sys.stdin.read()):
        try:
            answer = estimate(question)
        except Exception as error:
            said = (
                str(error) if isinstance(error, TrainingError) else f"This model can't be traced: {error!r}"
            )
            answer = Answer(error=said[:500])
        print(answer.model_dump_json(), flush=True)


if __name__ == "__main__":
    main()
