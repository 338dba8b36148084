"""Choosing the device, loading the base model and adding the adapter."""

import os
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from gpufleet.spec import AdapterSpec

from .errors import TrainingError


def choose_device() -> torch.device:
    """A job that was given a real card must use it: hours on the CPU would hide the fault."""
    assigned = os.environ.get("CUDA_VISIBLE_DEVICES")
    if assigned == "" or os.environ.get("GPUFLEET_SIMULATED"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cuda")
    if assigned and "GPUFLEET_JOB_ID" in os.environ:
        raise TrainingError(
            f"It was given a card, but torch {torch.__version__} can't use it. Run gpufleet doctor there."
        )
    return torch.device("cpu")


def load_base(name: str, device: torch.device) -> tuple[Any, Any]:
    """The model and its tokenizer. Code that comes with a model is never run."""
    if name.startswith(("/", ".")) and not os.path.isdir(name):
        raise TrainingError(
            f"adapter.base_model: {name} is no folder on this host. Copy it there, or give a Hub name."
        )
    transformers.logging.disable_progress_bar()
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            config=config,
            dtype=torch.bfloat16 if has_bf16 else torch.float32,
            trust_remote_code=False,
            device_map=device,
        )
    except (OSError, ValueError) as error:
        raise TrainingError(
            f"adapter.base_model: can't load {name} as a causal language model. Check its name, and that "
            "this host reaches huggingface.co or has it cached. "
            f"({str(error).splitlines()[0][:200]})"
        ) from None
    return model, tokenizer


def add_adapter(model: Any, settings: AdapterSpec) -> Any:
    head = model.get_output_embeddings()
    layers = {
        name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)
    }
    inner = [name for name, module in layers.items() if module is not head]
    targets = [target for target in settings.target_modules if target != "all-linear"]
    unmatched = [
        target for target in targets if not any(f".{name}".endswith(f".{target}") for name in layers)
    ]
    if unmatched or not inner:
        existing = ", ".join(sorted({name.rpartition(".")[2] for name in inner})) or "none"
        problem = f"{', '.join(unmatched)} matches no layer" if unmatched else "there is no layer to train"
        raise TrainingError(f"adapter.target_modules: {problem}. This model's linear layers are: {existing}.")
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        lora_dropout=settings.dropout,
        target_modules=targets or "all-linear",
        fan_in_fan_out=isinstance(layers[inner[0]], Conv1D),
    )
    return get_peft_model(model, config)
