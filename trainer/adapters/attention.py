"""Keeps attention on the kernels that suit batches of ever-changing shapes."""

from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

_UNGROUPED = "sdpa_ungrouped"


def choose_kernels(model: Any, device_type: str) -> None:
    """Set how a model attends when it runs on this type of device."""
    if device_type != "cuda":
        return
    # cuDNN, which torch prefers from the H100 on, takes up to a second to plan for each new shape.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Only the flash kernel takes grouped heads, and it needs 16 bits and a card that has bf16. In its place
    # torch would use the kernel whose memory grows with the square of the length. The rule goes by the
    # precision alone, so that an estimate holds for every card.
    config = model.config.get_text_config()
    heads = getattr(config, "num_attention_heads", None)
    is_grouped = getattr(config, "num_key_value_heads", heads) not in (heads, None)
    if is_grouped and model.dtype != torch.bfloat16 and config._attn_implementation == "sdpa":
        model.set_attn_implementation(_UNGROUPED)


def _with_own_keys(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *args: Any,
    **kw: Any,
) -> tuple[torch.Tensor, None]:
    """Attend with a copy of the keys and values for each head, as the memory-efficient kernel needs."""
    copies = query.shape[1] // key.shape[1]
    ungrouped: Any = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(
        ungrouped, query, repeat_kv(key, copies), repeat_kv(value, copies), *args, **kw
    )


transformers.AttentionInterface.register(_UNGROUPED, _with_own_keys)
transformers.AttentionMaskInterface.register(_UNGROUPED, sdpa_mask)
