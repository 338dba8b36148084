"""Checks that stock PEFT would load an adapter, on a copy of the model that has no weights."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch

# A job asks first of the model's outline and then of the loaded model, and a sweep's jobs ask alike.
_answers: dict[int, str] = {}


def peft_objection(
    model: Any, target_modules: Sequence[str], layers: Sequence[str], modules_to_save: Sequence[str]
) -> str:
    """Say why PEFT, given these settings, would not load LoRA into exactly `layers`. Empty if it would."""
    structure = (type(model), model.config.model_type, *(name for name, _ in model.named_modules()))
    key = hash((structure, tuple(target_modules), tuple(layers), tuple(modules_to_save)))
    if key not in _answers:
        try:
            with warnings.catch_warnings(action="ignore"):
                _answers[key] = _dry_run(model, list(target_modules), layers, list(modules_to_save))
        except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
            _answers[key] = " ".join(str(error).split())[:300] or repr(error)
    return _answers[key]


def _dry_run(model: Any, target_modules: list[str], layers: Sequence[str], modules_to_save: list[str]) -> str:
    import peft  # Only here, as most jobs never need it.

    config = peft.LoraConfig(
        r=1, task_type="CAUSAL_LM", target_modules=target_modules, modules_to_save=modules_to_save or None
    )
    with torch.device("meta"):
        twin = type(model)(copy.deepcopy(model.config))
    dropped = _drop_repeated_blocks(twin, set(layers), modules_to_save)
    # Not under the meta device: PEFT imports bitsandbytes here, whose tables would be made with no data.
    adapted = peft.get_peft_model(twin, config, low_cpu_mem_usage=True)
    weights = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    expected = {
        f"base_model.model.{name}.lora_{side}.weight" for name in set(layers) - dropped for side in "AB"
    }
    if differing := expected ^ {key for key in weights if ".lora_" in key}:
        return f"It would adapt other layers than were trained, as with {min(differing)}."
    loaded: Any = peft.set_peft_model_state_dict(adapted, weights)
    if unplaced := loaded.unexpected_keys:
        return f"It would find no place for {unplaced[0]}."
    return ""


def _drop_repeated_blocks(model: Any, layers: set[str], modules_to_save: Sequence[str]) -> set[str]:
    """Keep one of the blocks that are built and adapted alike, as PEFT takes seconds over a deep model.

    Returns the names of the modules that are gone.
    """
    endings, dropped = tuple(f".{name}" for name in modules_to_save), set[str]()
    for prefix, blocks in list(model.named_modules()):
        if not isinstance(blocks, torch.nn.ModuleList) or prefix in dropped:
            continue
        seen = set()
        for number, block in enumerate(blocks):
            parts = dict(block.named_modules(prefix=f"{prefix}.{number}"))
            kind = tuple(
                (type(part), name in layers, f".{name}".endswith(endings)) for name, part in parts.items()
            )
            if kind in seen:
                blocks[number] = torch.nn.Identity()
                dropped.update(parts)
            seen.add(kind)
    return dropped
