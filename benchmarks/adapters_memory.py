"""The memory estimate against the real peak of tensors, and memory against the size of a data set.

python -m benchmarks.adapters_memory [estimate] [data]

The models have the shapes of SmolLM2-135M, GPT-2 and Pythia-160M, with random weights. They train on a
card if there is one. The real peak is the weights' size plus the allocator's own record of two steps.
"""

import gc
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from gpufleet.trainer_config import Question
from tests.support.lab import GPUFLEET
from tests.support.tiny import save_tiny_model
from tests.support.training import Job, allocated_peak_mb
from trainer.adapters.base import choose_device, has_bf16, load_base
from trainer.adapters.estimate import estimate as estimated

_768 = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
MODELS = {
    "llama": {
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
    }
    | {"num_key_value_heads": 3, "head_dim": 64, "vocab_size": 49152, "tie_word_embeddings": True},
    "gpt2": {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257},
    "gpt_neox": _768 | {"vocab_size": 50304},
}
SHAPES = {"cpu": [(1, 64), (4, 64), (1, 384)], "cuda": [(1, 128), (4, 512), (16, 1024)]}


def estimate(folder):
    device = choose_device()
    (folder / "long.txt").write_text("".join(f"{n} {'word ' * 400}\n" for n in range(40)))
    for name, shape in MODELS.items():
        model = save_tiny_model(folder / name, name, **shape)
        for batch_size, max_length in SHAPES[device.type]:
            settings = {"batch_size": batch_size, "max_length": max_length, "steps": 2, "validation": 0}
            job = Job(folder / "job", base_model=str(model), dataset=str(folder / "long.txt"), **settings)
            answer = estimated(Question.about(job.config.settings, device.type, has_bf16(device)))
            said_mb = answer.weights_mb + answer.adapter_mb + answer.activations_mb
            base = load_base(job.config.settings, device)
            real_mb = base.model.get_memory_footprint() / 2**20 + allocated_peak_mb(job, base)
            print(
                f"{name}, {batch_size} x {max_length} on {device.type}: estimated {said_mb:.0f} MiB, "
                f"real {real_mb:.0f} MiB, {said_mb / real_mb - 1:+.1%}",
                flush=True,
            )
            del base
            gc.collect()


def data(folder):
    model = save_tiny_model(folder / "tiny")
    for rows in (10_000, 100_000):
        with (folder / "rows.jsonl").open("w") as file:
            for n in range(rows):
                print(json.dumps({"question": f"Say {n} often", "answer": f"{n:06} " * 100}), file=file)
        adapter = {"base_model": str(model), "dataset": "rows.jsonl", "steps": 20, "validation": 8}
        (folder / "job.json").write_text(json.dumps({"kind": "adapter", "adapter": adapter}))
        env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        subprocess.run([GPUFLEET, "train", "job.json"], cwd=folder, env=env, check=True, capture_output=True)
        peak_mb = json.loads((folder / "adapter" / "training.json").read_text())["peak_memory_mb"]
        size_mb = (folder / "rows.jsonl").stat().st_size / 2**20
        print(f"{rows:,} rows, {size_mb:.0f} MiB: the trainer's peak RSS is {peak_mb} MiB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for part in sys.argv[1:] or ["estimate", "data"]:
            {"estimate": estimate, "data": data}[part](Path(scratch))
