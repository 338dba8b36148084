"""Measures tokens a second for one and eight adapters beside stock PEFT, and the speed of matrix products."""

import copy
import gc
import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..adapters import attention
from ..adapters.base import Base, dtype_of
from ..adapters.data import Data
from .models import byte_tokenizer, random_model, write_texts
from .report import Failed
from .runs import Run, train
from .stock import train_with_peft


@dataclass(frozen=True)
class _Work:
    like: str
    shape: dict[str, Any]
    batch_size: int
    lengths: tuple[int, int]
    warm_steps: int
    timed_steps: int
    matrix_size: int


def _shape(*sizes: int) -> dict[str, int]:
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return dict(zip((*names, "num_key_value_heads", "head_dim", "vocab_size"), sizes, strict=True))


_WORK = {
    "cuda": _Work("Qwen2.5-0.5B", _shape(896, 4864, 24, 14, 2, 64, 151936), 4, (64, 192), 3, 10, 4096),
    "cpu": _Work("SmolLM2-135M", _shape(576, 1536, 30, 9, 3, 64, 49152), 1, (16, 24), 1, 2, 1024),
}


def check(device: torch.device, folder: Path) -> dict[str, Any]:
    work, dtype, tokenizer = _WORK[device.type], dtype_of("auto", device), byte_tokenizer()
    steps = work.warm_steps + work.timed_steps
    data = write_texts(folder / "texts.txt", steps * work.batch_size, *work.lengths)
    usual: dict[str, Any] = {"base_model": work.like, "dataset": str(data), "validation": 0, "steps": steps}
    with torch.device(device):
        model = random_model(tokenizer, tie_word_embeddings=True, dtype=dtype, **work.shape)
    runs = [Run(folder / str(n), batch_size=work.batch_size, seed=n, **usual) for n in range(9)]

    def tokens_per_s(group: list[Run], stepped_s: list[float]) -> float:
        datas = [Data.of(run.config, base) for run in group]
        timed = range(work.warm_steps, steps)
        tokens = sum(len(one.sample(n)) for one in datas for step in timed for n in one.numbers(step))
        return tokens / (stepped_s[-1] - stepped_s[work.warm_steps - 1])

    ours = []
    for group in (runs[:1], runs[1:]):
        twin = _twin(model)
        attention.choose_kernels(twin, device.type)
        train(group, base := Base(twin, tokenizer))
        for run in group:
            run.must_have_ended_with(0)
        ours.append(tokens_per_s(group, group[-1].stepped_s))
    gc.collect()
    stock = train_with_peft(model, runs[0].config.settings, Data.of(runs[0].config, base), device)
    theirs, first = tokens_per_s(runs[:1], stock.stepped_s), runs[0].series("loss")[0]
    if not math.isclose(first, stock.losses[0], rel_tol=0.02):
        raise Failed(f"The first loss is {first:.3f}, and stock PEFT's {stock.losses[0]:.3f}.")
    tflops, precision = _matrix_tflops(device, dtype, work.matrix_size), str(dtype).removeprefix("torch.")
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "detail": f"Tokens a second: {ours[0]:,.0f} for one adapter ({ours[0] / theirs:.1f}x PEFT's "
        f"{theirs:,.0f}), and {ours[1]:,.0f} for eight ({ours[1] / theirs:.1f}x). The model has the shape of "
        f"{work.like}, in {precision}, with batches of {work.batch_size} x {work.lengths[0]} to "
        f"{work.lengths[1]} tokens. A pass costs as much as {base.pass_cost:,.0f} tokens. Matrix products "
        f"run at {tflops:.3g} TFLOP/s.",
        "speed": {
            "device": str(device),
            "name": card.name if card else "CPU",
            "uuid": f"GPU-{card.uuid}" if card else None,
            "dtype": precision,
            "tflops": round(tflops, 3),
            "tokens_per_s": round(ours[1], 1),
        },
    }


def _twin(model: Any) -> Any:
    """Return a copy of a model that shares its weights, since training leaves hooks on the modules."""
    return copy.deepcopy(model, {id(weights): weights for weights in model.parameters()})


def _matrix_tflops(device: torch.device, dtype: torch.dtype, size: int) -> float:
    """Return the speed of dense products over a second, after one round to warm up."""
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    product, ended_s = torch.empty_like(matrix), list[float]()
    while len(ended_s) < 2 or ended_s[-1] - ended_s[0] < 1:
        for _ in range(10):
            torch.mm(matrix, matrix, out=product)
        # Reading the result waits for the device.
        product[0, 0].item()
        ended_s.append(time.perf_counter())
    return 10 * (len(ended_s) - 1) * 2 * size**3 / (ended_s[-1] - ended_s[0]) / 1e12
