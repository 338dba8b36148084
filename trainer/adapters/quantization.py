"""Bases in 4 or 8 bits, through bitsandbytes: quantized as they load, or saved that way."""

import importlib.util
from typing import Any

import torch
import transformers
from transformers.quantizers.quantizers_utils import should_convert_module

from gpufleet.adapter_spec import AdapterSpec

from ..errors import TrainingError


def saved_in(config: Any) -> dict[str, Any]:
    """Return the bitsandbytes settings that a model was saved with, if any."""
    saved = getattr(config, "quantization_config", None) or {}
    saved = saved if isinstance(saved, dict) else saved.to_dict()
    return saved if saved.get("load_in_4bit") or saved.get("load_in_8bit") else {}


def asked_for(settings: AdapterSpec, config: Any, dtype: torch.dtype) -> Any:
    """Return the settings to quantize a model with as it loads. One saved quantized stays as it is."""
    if settings.quantize == "none" or getattr(config, "quantization_config", None):
        return None
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )


def load_options(settings: AdapterSpec, config: Any, dtype: torch.dtype) -> dict[str, Any]:
    asked = asked_for(settings, config, dtype)
    if (asked or saved_in(config)) and not importlib.util.find_spec("bitsandbytes"):
        what = "adapter.quantize: 4bit" if asked else f"adapter.base_model: {settings.base_model}"
        raise TrainingError(f"{what} needs bitsandbytes. Install gpufleet's train extra on this host again.")
    return {"quantization_config": asked} if asked else {}


def make_trainable(model: Any, dtype: torch.dtype) -> None:
    """Have 4-bit layers compute in `dtype`, by kernels that have a backward pass."""
    for layer in model.modules():
        # A model that was saved in 4 bits names the precision of the card that it was saved on.
        if type(layer).__name__ == "Linear4bit":
            layer.compute_dtype = dtype
        # The fastest CPU kernel repacks the weights for inference.
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def bytes_per_weight(quantization: dict[str, Any]) -> float:
    if not quantization.get("load_in_4bit"):
        return 1
    # Each 64 weights have a scale: of four bytes, or of one, with four more for each 256 of those.
    return 0.5 + (1 / 64 + 4 / (64 * 256) if quantization.get("bnb_4bit_use_double_quant") else 4 / 64)


def skips(quantization: dict[str, Any], name: str) -> bool:
    """Tell whether the linear layer of this name is left unquantized."""
    return not should_convert_module(name, quantization.get("llm_int8_skip_modules"))
