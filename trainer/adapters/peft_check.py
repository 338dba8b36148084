"""Asking stock PEFT whether it would load an adapter, on a copy of the model that has no weights."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import peft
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
            with warnings.catch_warnings(action="ignore"), torch.device("meta"):
                _answers[key] = _dry_run(model, list(target_modules), layers, list(modules_to_save))
        except (ValueError, TypeError, KeyError, AttributeError, RuntimeError) as error:
            _answers[key] = " ".join(str(error).split())[:300] or repr(error)
    return _answers[key]


def _dry_run(model: Any, target_modules: list[str], layers: Sequence[str], modules_to_save: list[str]) -> str:
    config = peft.LoraConfig(
        r=1, task_type="CAUSAL_LM", target_modules=target_modules, modules_to_save=modules_to_save or None
    )
    adapted = peft.get_peft_model(type(model)(copy.deepcopy(model.config)), config)
    weights = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    expected = {f"base_model.model.{name}.lora_{side}.weight" for name in layers for side in "AB"}
    if differing := expected ^ {key for key in weights if ".lora_" in key}:
        return f"It would adapt other layers than were trained, as with {min(differing)}."
    loaded: Any = peft.set_peft_model_state_dict(adapted, weights)
    if unplaced := loaded.unexpected_keys:
        return f"It would find no place for {unplaced[0]}."
    return ""
