"""One adapter's training, from data set to files."""

import json
import math
import statistics
import time
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from gpufleet import report
from gpufleet.datasets import read_examples
from gpufleet.spec import AdapterSpec

from . import models, samples
from .errors import TrainingError

PRINT_EVERY_S = 2.0


def train(settings: AdapterSpec, dataset: Path, out: Path) -> dict[str, Any]:
    """Writes the adapter in PEFT's format, and beside it the summary that is returned."""
    device = models.choose_device()
    print(f"Loading {settings.base_model}", flush=True)
    base, tokenizer = models.load_base(settings.base_model, device)
    torch.manual_seed(settings.seed)
    model = models.add_adapter(base, settings)
    max_length = min(
        settings.max_length, getattr(base.config, "max_position_embeddings", None) or settings.max_length
    )
    data = samples.tokenise(read_examples(dataset), tokenizer, max_length)
    print(
        f"{len(data.kept)} examples: {data.cut} cut to {max_length} tokens, "
        f"{data.skipped} more skipped for having no answer"
    )
    losses = _fit(model, data.kept, settings, device)
    tenth = max(1, len(losses) // 10)
    summary = {
        "steps": len(losses),
        "first_loss": statistics.mean(losses[:tenth]),
        "last_loss": statistics.mean(losses[-tenth:]),
        "examples": len(data.kept),
        "examples_cut": data.cut,
        "examples_skipped": data.skipped,
        "prompt_format": samples.prompt_format(tokenizer),
        "device": device.type,
    }
    model.save_pretrained(out, save_embedding_layers=False)
    # PEFT's model card is a form of blanks.
    (out / "README.md").unlink(missing_ok=True)
    (out / "training.json").write_text(json.dumps(summary, indent=2) + "\n")
    print("Saved the adapter. Its loss went from {first_loss:.3f} to {last_loss:.3f}.".format(**summary))
    return summary


def _fit(model: Any, data: list[samples.Sample], settings: AdapterSpec, device: torch.device) -> list[float]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=settings.lr)
    total = settings.steps or math.ceil(settings.epochs * math.ceil(len(data) / settings.batch_size))
    where = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"the CPU, {torch.get_num_threads()} threads"
    )
    print(
        f"Training {sum(p.numel() for p in parameters):,} parameters for {total} steps on {where}", flush=True
    )
    model.train()
    report(step=0, total_steps=total)
    losses: list[float] = []
    printed_s = 0.0
    for step, batch in enumerate(
        islice(samples.batches(data, settings.batch_size, settings.seed), total), start=1
    ):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}, use_cache=False).loss
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, settings.max_grad_norm)
        if not math.isfinite(loss.item() + norm.item()):
            raise TrainingError(
                f"Training diverged at step {step}: its loss is not finite. Lower adapter.lr."
            )
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        report(step=step, total_steps=total, loss=losses[-1])
        if step == total or time.monotonic() > printed_s + PRINT_EVERY_S:
            printed_s = time.monotonic()
            print(f"step {step}/{total}  loss {losses[-1]:.4f}", flush=True)
    return losses
