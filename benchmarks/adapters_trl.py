"""One fine-tune with gpufleet and with TRL's SFTTrainer, and the share of the matrix speed that each reaches.

python -m benchmarks.adapters_trl GSM8K_JSONL [--rounds 3]

Both are timed as whole processes, by turns, with the model downloaded and nothing tokenised beforehand.
The useful work is the frozen layers' products, forwards and backwards, for each real token, and the output
head's for each answer token. The matrix speed is that of one large fp32 product.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
import torch

from gpufleet.adapter_spec import AdapterSpec
from tests.support.lab import GPUFLEET
from trainer.adapters.base import choose_device, load_outline
from trainer.adapters.data import Data


def matrix_flops(device):
    size = 8192 if device.type == "cuda" else 2048
    matrix, times = torch.rand(size, size, device=device), []
    for _ in range(12):
        began_s = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - began_s)
    return 2 * size**3 / min(times)


def useful_flops(settings):
    base = load_outline(settings)
    data = Data(settings, Path(), base)
    samples = [data.sample(number) for number in range(data.examples)]
    weights = sum(layer.inputs * layer.outputs for layer in base.layers)
    return 4 * sum((len(one) - 1) * weights + one.scored * base.head.weight.numel() for one in samples)


def timed(argv, folder):
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": huggingface_hub.constants.HF_HOME}
        began_s = time.monotonic()
        done = subprocess.run([*argv, folder / "out"], env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return time.monotonic() - began_s, done.stdout


def main(given, folder):
    (folder / "rows.jsonl").write_text("\n".join(given.dataset.read_text().splitlines()[: given.rows]))
    job = {"base_model": given.model, "dataset": str(folder / "rows.jsonl"), "precision": "fp32"}
    job |= {"epochs": 1, "rank": 16, "batch_size": 4, "max_length": 512, "lr": 2e-4, "validation": 0}
    (folder / "job.json").write_text(json.dumps({"kind": "adapter", "adapter": job}))
    huggingface_hub.snapshot_download(given.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    work, speeds, times = useful_flops(AdapterSpec(**job)), [], {"gpufleet": [], "TRL": []}
    for _ in range(given.rounds):
        speeds.append(matrix_flops(choose_device()))
        ours_s, _ = timed([GPUFLEET, "train", folder / "job.json", "--out"], folder)
        points = map(json.loads, (folder / "out" / "metrics.jsonl").read_text().splitlines())
        loss = statistics.mean(point["loss"] for point in points if "loss" in point)
        theirs_s, said = timed([sys.executable, "-m", "benchmarks.stock_trl", json.dumps(job)], folder)
        times["gpufleet"].append(ours_s)
        times["TRL"].append(theirs_s)
        print(
            f"gpufleet {ours_s:.1f} s, mean loss {loss:.4f}; TRL {theirs_s:.1f} s, {said.splitlines()[-1]}",
            flush=True,
        )
    medians, speed = {name: statistics.median(own) for name, own in times.items()}, max(speeds)
    print(
        f"Matrix speed: {speed / 1e9:.0f} GFLOP/s, at which the useful work would take {work / speed:.1f} s"
    )
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.1f} s at the median, {work / speed / seconds:.0%} of the matrix speed")
    print(f"gpufleet is {medians['TRL'] / medians['gpufleet']:.2f}x sooner")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
