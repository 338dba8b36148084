"""Eight adapters through gpufleet, beside stock PEFT.

python -m benchmarks.adapters_sweep GSM8K_JSONL [sweep alone stock halving memory quality]

gpufleet's times run from `gpufleet submit` to its return, with a server and a worker on this machine.
PEFT's run from the start of its process to its end. The model is downloaded before either is timed.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peft
import psutil
import pynvml
import torch
import transformers

from tests.support.lab import Lab

RATES = [5e-5, 1e-4, 2e-4, 5e-4, 1e-3, 2e-3, 5e-3, 1e-2]


class Bench:
    def __init__(self, lab, settings):
        self.lab, self.settings = lab, settings
        self.sweep_s = self.full = None

    def job_file(self, settings=(), **job):
        path = self.lab.folder / "job.json"
        path.write_text(json.dumps({"kind": "adapter", "adapter": self.settings | dict(settings), **job}))
        return path

    def ours(self, settings=(), **job):
        """Return the seconds taken, and the job or the sweep."""
        began_s = time.monotonic()
        done = self.lab.cli_json("submit", self.job_file(settings, **job), "--wait")
        return time.monotonic() - began_s, done

    def start_peft(self, **settings):
        argv = [sys.executable, "-m", "benchmarks.stock_peft", json.dumps(self.settings | settings)]
        out = self.lab.folder / f"peft-{settings['lr']}"
        return subprocess.Popen([*argv, out], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)

    def peft(self, lr):
        """Return the seconds taken, and the validation loss."""
        began_s = time.monotonic()
        printed = self.start_peft(lr=lr).communicate()[0]
        return time.monotonic() - began_s, float(printed.split()[-1])


def sweep(bench):
    """Time the sweep. It runs first, and so pays for the memory estimate and for tokenising."""
    bench.sweep_s, bench.full = bench.ours(sweep={"lr": RATES})
    print(f"A sweep of eight: {bench.sweep_s:.0f} s", flush=True)


def alone(bench):
    print(f"One adapter: {bench.ours()[0]:.0f} s", flush=True)


def stock(bench):
    times, losses = zip(*map(bench.peft, RATES), strict=True)
    print(f"Eight PEFT processes in a row: {sum(times):.0f} s, {min(times):.0f} to {max(times):.0f} each")
    if bench.full:
        ours = {one["params"]["lr"]: one["metrics"]["val_loss"] for one in bench.full["leaderboard"]}
        gaps = [abs(ours[lr] - loss) for lr, loss in zip(RATES, losses, strict=True)]
        print(f"That is {sum(times) / bench.sweep_s:.2f}x as long as the sweep")
        print(f"Validation losses differ by {statistics.median(gaps):.4f} (median), {max(gaps):.4f} at most")


def peak_mb(processes, is_over):
    """Return the card's used memory, or with no card the processes' PSS, which counts shared pages once."""
    peak = 0
    while not is_over():
        total = 0
        if torch.cuda.is_available():
            pynvml.nvmlInit()
            total = pynvml.nvmlDeviceGetMemoryInfo(
                pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlMemory_v2
            ).used
        for process in [] if total else processes():
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
        peak = max(peak, total)
        time.sleep(0.25)
    return peak / 2**20


def memory(bench):
    lab, steps = bench.lab, 150 if torch.cuda.is_available() else 3

    def launched():
        return [
            p for p in psutil.process_iter(["cmdline"]) if "/launches/" in " ".join(p.info["cmdline"] or ())
        ]

    few = {"steps": steps, "validation": 2}
    sent = lab.cli_json("submit", bench.job_file(few | {"schedule": "round_robin"}, sweep={"lr": RATES}))
    ours_mb = peak_mb(launched, lambda: set(lab.get(f"/sweeps/{sent['id']}")["counts"]) == {"succeeded"})
    time.sleep(5)
    eight = [bench.start_peft(lr=lr, **few) for lr in RATES]
    theirs_mb = peak_mb(
        lambda: [psutil.Process(one.pid) for one in eight],
        lambda: any(one.poll() is not None for one in eight),
    )
    for one in eight:
        one.kill()
    print(f"Round-robin, supervisors included: {ours_mb:.0f} MiB")
    print(f"Eight PEFT processes at once: {theirs_mb:.0f} MiB, {theirs_mb / ours_mb:.1f}x as much")


def halving(bench):
    full = bench.full or bench.ours(sweep={"lr": RATES})[1]
    seconds, halved = bench.ours(sweep={"lr": RATES}, early_stopping=True)
    steps = [sum(one["progress"]["step"] for one in run["leaderboard"]) for run in (halved, full)]
    winner = next(one for one in halved["leaderboard"] if one["reason"] == "completed")
    print(f"Early stopping: {steps[0] / steps[1]:.0%} of the samples, in {seconds:.0f} s")
    for name, one in (("Its winner", winner), ("The full sweep's", full["leaderboard"][0])):
        print(f"{name}: lr {one['params']['lr']}, validation loss {one['metrics']['val_loss']:.4f}")


def quality(bench):
    """Train on all but the last 30 rows, and score those with stock PEFT, written in three ways."""
    lines = Path(bench.settings["dataset"]).read_text().splitlines()
    (bench.lab.folder / "seen.jsonl").write_text("\n".join(lines[:-30]))
    _, job = bench.ours({"dataset": "seen.jsonl"})
    bench.lab.cli("download", job["id"], "--out", "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.settings["base_model"])
    base = transformers.AutoModelForCausalLM.from_pretrained(bench.settings["base_model"], dtype="float32")
    model = peft.PeftModel.from_pretrained(base, bench.lab.folder / "adapter")

    def as_chat(question):
        chat = [{"role": "user", "content": question}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)

    @torch.no_grad()
    def losses(prompt_of):
        answers, wholes = [], []
        for row in map(json.loads, lines[-30:]):
            prompt = prompt_of(row["question"])
            ids = torch.tensor(tokenizer(prompt + row["answer"]).input_ids)
            wholes.append(
                torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
            )
            answers.append(wholes[-1][len(tokenizer(prompt).input_ids) - 1 :])
        return torch.cat(answers).mean().item(), torch.cat(wholes).mean().item()

    ways = {"chat": as_chat, "bare": "{}\n".format, "labelled": "Question: {}\nAnswer: ".format}
    for name, prompt_of in ways.items():
        with model.disable_adapter():
            before = losses(prompt_of)
        for what, old, new in zip(("answer", "all"), before, losses(prompt_of), strict=True):
            print(
                f"Unseen rows, {name}, {what} tokens: {old:.3f} to {new:.3f}, {1 - new / old:.1%} lower",
                flush=True,
            )


def main():
    parts = {part.__name__: part for part in (sweep, alone, stock, halving, memory, quality)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--max-length", type=int, default=160)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    settings = {"base_model": given.model, "dataset": str(given.dataset.resolve()), "steps": given.steps}
    settings |= {"batch_size": given.batch_size, "max_length": given.max_length, "lr": 1e-3, "rank": 8}
    settings |= {"target_modules": ["q_proj", "v_proj"], "seed": given.seed}
    transformers.AutoModelForCausalLM.from_pretrained(given.model)
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            "XDG_CACHE_HOME": folder,
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
        }
        with Lab(Path(folder), worker=True, env=caches) as lab:
            while not lab.get("/nodes")["items"][0]["cpus"]:
                time.sleep(0.1)
            bench = Bench(lab, settings)
            for name in given.parts:
                parts[name](bench)


if __name__ == "__main__":
    main()
