"""Saves and loads an adapter's files: PEFT's two, a summary, and a model card."""

import json
import math
from pathlib import Path
from typing import Any

import yaml
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from gpufleet.adapter_spec import FILE_SETTINGS, AdapterSpec

from ..errors import TrainingError
from .base import Base
from .lora import Lora

WEIGHTS, CONFIG, SUMMARY, CARD = (
    "adapter_model.safetensors",
    "adapter_config.json",
    "training.json",
    "README.md",
)
_FIGURES = {
    "sft": """\
`first_loss` and `last_loss` are means over the first and the last tenth of the steps. `val_loss` is the
mean over the answer tokens of the held-out examples.""",
    "dpo": """\
It was trained by direct preference optimization (DPO). An answer's reward is `beta` times the log of how
much likelier it is with the adapter than under the reference, which is the model that training began from.
A pair's reward margin is the chosen answer's reward less the rejected one's, and its loss is
`-log(sigmoid(margin))`, which starts at 0.693. Reward accuracy is the share of pairs whose margin is above 0.
The `first_` and `last_` figures are means over the first and the last tenth of the steps, and the `val_`
ones over the held-out pairs.""",
}


def save(
    out: Path, name: str, lora: Lora, base: Base, settings: AdapterSpec, results: dict[str, Any]
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    tensors = dict(lora.matrices()) | lora.whole.buffers_by_peft_name()
    weights = {key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
    save_file(weights, out / WEIGHTS, metadata={"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": settings.base_model,
        "revision": base.revision,
        "r": settings.rank,
        "lora_alpha": settings.alpha or 2 * settings.rank,
        "lora_dropout": settings.dropout,
        "use_rslora": settings.use_rslora,
        "target_modules": lora.targets.names,
        "modules_to_save": settings.modules_to_save or None,
        "fan_in_fan_out": isinstance(lora.layers[0].module, Conv1D),
        "bias": "none",
        "inference_mode": True,
    }
    summary = {**results, "base_revision": base.revision}
    (out / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    (out / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    (out / CARD).write_text(_card(name, settings, summary), encoding="utf-8")


def load_into(lora: Lora, folder: Path) -> None:
    """Start from a saved adapter. A module that only the new one trains whole starts as the base has it."""
    saved, own = load_file(folder / WEIGHTS), dict(lora.matrices())
    config = json.loads((folder / CONFIG).read_bytes())
    for key in lora.whole.buffers_by_peft_name():
        saved.pop(key, None)
    if config.get("modules_to_save") and any(".lora_" not in key for key in saved.keys() - own.keys()):
        raise TrainingError(
            f"adapter.init_from: that adapter trained {', '.join(config['modules_to_save'])} whole. "
            "Give the same modules_to_save."
        )
    needed = {key: value.shape for key, value in own.items() if ".lora_" in key or key in saved}
    if {key: value.shape for key, value in saved.items()} != needed:
        targets = config["target_modules"]
        raise TrainingError(
            f"adapter.init_from: that adapter has rank {config['r']} on "
            f"{targets if isinstance(targets, str) else ', '.join(targets[:10])} of "
            f"{config['base_model_name_or_path']}. Give the same rank, target_modules and base_model."
        )
    # At another alpha, B is scaled to match, so that training goes on from the same model.
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"])
    for key, matrix in saved.items():
        own[key].copy_(matrix * (scale / lora.scale) if ".lora_B." in key else matrix)


def _card(name: str, settings: AdapterSpec, summary: dict[str, Any]) -> str:
    is_dpo = settings.method == "dpo"
    about = {"base_model": settings.base_model, "library_name": "peft", "tags": ["lora", *["dpo"] * is_dpo]}
    unused = {*FILE_SETTINGS, "init_from", *([] if is_dpo else ["beta"])}
    used = settings.model_dump(mode="json", exclude=unused, exclude_none=True)
    return f"""---
{yaml.safe_dump(about)}---

# {name}

A LoRA adapter for `{settings.base_model}`, trained with gpufleet.

```python
from peft import PeftModel
from transformers import AutoModelForCausalLM

base = AutoModelForCausalLM.from_pretrained({settings.base_model!r}, revision={summary["base_revision"]!r})
model = PeftModel.from_pretrained(base, "path/to/this/folder")
```

## Results

{_FIGURES[settings.method]}
The weights, and the figures on held-out data, are those of step `kept_step`.

```yaml
{yaml.safe_dump(summary, sort_keys=False)}```

## Settings

```yaml
{yaml.safe_dump(used, sort_keys=False, allow_unicode=True)}```
"""
