"""An adapter's files: PEFT's two, a summary, and a model card."""

import json
from pathlib import Path
from typing import Any

import yaml
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from gpufleet.adapter_spec import AdapterSpec

from ..errors import TrainingError
from .base import Base, ends_in
from .lora import Lora

WEIGHTS, CONFIG, SUMMARY, CARD = (
    "adapter_model.safetensors",
    "adapter_config.json",
    "training.json",
    "README.md",
)


def save(
    out: Path, name: str, lora: Lora, base: Base, settings: AdapterSpec, results: dict[str, Any]
) -> None:
    out.mkdir(parents=True, exist_ok=True)
    weights = {key: matrix.to("cpu", copy=True) for key, matrix in lora.matrices()}
    save_file(weights, out / WEIGHTS, metadata={"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": settings.base_model,
        "revision": base.revision,
        "r": settings.rank,
        "lora_alpha": settings.alpha or 2 * settings.rank,
        "lora_dropout": settings.dropout,
        "target_modules": _shortest_names(lora, base),
        "fan_in_fan_out": isinstance(lora.layers[0].module, Conv1D),
        "bias": "none",
        "inference_mode": True,
    }
    summary = {**results, "base_revision": base.revision}
    (out / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    (out / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
    (out / CARD).write_text(_card(name, settings, summary), encoding="utf-8")


def load_into(lora: Lora, folder: Path) -> None:
    saved, own = load_file(folder / WEIGHTS), dict(lora.matrices())
    if {key: value.shape for key, value in saved.items()} != {key: value.shape for key, value in own.items()}:
        config = json.loads((folder / CONFIG).read_bytes())
        targets = ", ".join(config["target_modules"][:10])
        raise TrainingError(
            f"adapter.init_from: that adapter has rank {config['r']} on {targets} of "
            f"{config['base_model_name_or_path']}. Give the same rank, target_modules and base_model."
        )
    for key, matrix in own.items():
        matrix.copy_(saved[key])


def _shortest_names(lora: Lora, base: Base) -> list[str]:
    """PEFT matches names by their endings, so an ending will do where it matches no other module."""
    names = [layer.name for layer in lora.layers]
    endings = sorted({name.rpartition(".")[2] for name in names})
    matched = [name for name, _ in base.model.named_modules() if ends_in(name, endings)]
    return endings if matched == names else names


def _card(name: str, settings: AdapterSpec, summary: dict[str, Any]) -> str:
    about = {"base_model": settings.base_model, "library_name": "peft", "tags": ["lora"]}
    used = settings.model_dump(mode="json", exclude={"dataset", "init_from"}, exclude_none=True)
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

`first_loss` and `last_loss` are means over the first and the last tenth of the steps. `val_loss` is the
mean over the answer tokens of the held-out examples.

```yaml
{yaml.safe_dump(summary, sort_keys=False)}```

## Settings

```yaml
{yaml.safe_dump(used, sort_keys=False, allow_unicode=True)}```
"""
