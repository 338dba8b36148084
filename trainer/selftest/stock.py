"""A plain PEFT loop, as a researcher would write it, to compare the trainer's results and speed with."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import peft
import torch

from gpufleet.adapter_spec import AdapterSpec

from ..adapters.data import Data
from ..adapters.samples import Sample


@dataclass(frozen=True)
class Trained:
    weights: dict[str, torch.Tensor]
    losses: list[float]
    stepped_s: list[float]


def train_with_peft(model: Any, settings: AdapterSpec, data: Data, device: torch.device) -> Trained:
    """Train an adapter on `model`, which this changes, over the batches that the trainer takes."""
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,  # type: ignore[arg-type]
        target_modules=settings.target_modules or "all-linear",
        use_rslora=settings.use_rslora,
        modules_to_save=settings.modules_to_save or None,
        fan_in_fan_out=model.config.model_type == "gpt2",
    )
    torch.manual_seed(settings.seed)
    model = peft.get_peft_model(model, config).to(device).eval()
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer, losses, stepped_s = torch.optim.AdamW(trained, settings.lr), [], []
    for step in range(settings.total_steps(data.examples)):
        batch = padded([data.sample(number) for number in data.numbers(step)])
        # As Hugging Face's Trainer does. Without it, the adapter would compute in fp32.
        with torch.autocast(device.type, torch.bfloat16, enabled=model.dtype == torch.bfloat16):
            loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        stepped_s.append(time.perf_counter())
    weights = {name: value.cpu() for name, value in peft.get_peft_model_state_dict(model).items()}
    return Trained(weights, losses, stepped_s)


def padded(samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
    def pad(rows: Sequence[Any]) -> torch.Tensor:
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True)

    ids, scored = pad([one.ids for one in samples]), pad([one.mask for one in samples]).bool()
    mask = pad([[1] * len(one) for one in samples])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~scored, -100)}


def distance(weights: dict[str, torch.Tensor], reference: dict[str, torch.Tensor]) -> float:
    """Return how far two adapters are apart, relative to what training changed: B starts at zero."""
    assert weights.keys() == reference.keys()
    learned = torch.cat([value.flatten() for key, value in reference.items() if "lora_B" in key]).norm()
    return float(torch.cat([(weights[key] - reference[key]).flatten() for key in reference]).norm() / learned)
