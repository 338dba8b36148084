"""Streaming a base under a real cgroup limit, and sharding it over two ranks, beside training it in memory.

sudo python -m benchmarks.large_bases [streamed] [shared] [sharded]

The base is a Llama with 3.1 GiB of random weights in fp32, and every run is `gpufleet train` on the CPU.
A step is timed between two lines of its metrics, after the first step.
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from gpufleet import base_layouts
from gpufleet.adapter_spec import AdapterSpec
from gpufleet.cgroupfs import own_group
from gpufleet.trainer_config import Question
from gpufleet.units import MIB
from tests.support.lab import GPUFLEET
from trainer.adapters.estimate import estimate
from trainer.selftest.models import save_model, write_texts

SHAPE = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 30, "vocab_size": 32000}
SHAPE |= {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 128}
USUAL = {"base_model": "base", "dataset": "long.txt", "validation": 0, "steps": 2, "rank": 8}
USUAL |= {"batch_size": 4, "max_length": 512}


@contextlib.contextmanager
def limited_to(limit_mb):
    """Yield a function with which a child process enters a cgroup that has this much RAM and no swap."""
    own = own_group("memory", Path("/"))
    folder = (own.folder if own.version == 1 else own.mount) / f"gpufleet-benchmark-{os.getpid()}"
    folder.mkdir()
    try:
        ram, swap = ("max", "swap.max") if own.version == 2 else ("limit_in_bytes", "swappiness")
        (folder / f"memory.{ram}").write_text(str(int(limit_mb * MIB)))
        (folder / f"memory.{swap}").write_text("0")
        yield lambda: (folder / "cgroup.procs").write_text(str(os.getpid()))
    finally:
        folder.rmdir()


def train(folder, limit_mb=None, job=(), **adapter):
    """Run a job with the base's files out of the page cache, and return what was seen of it."""
    out = Path(tempfile.mkdtemp(dir=folder))
    (folder / "job.json").write_text(json.dumps({"kind": "adapter", "adapter": USUAL | adapter, **dict(job)}))
    for path in (folder / "base").glob("*.safetensors"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "XDG_CACHE_HOME": str(folder)}
    with (
        limited_to(limit_mb) if limit_mb else contextlib.nullcontext() as enter,
        (out / "log").open("w") as log,
    ):
        command = [GPUFLEET, "train", "job.json", "--out", out]
        process = psutil.Popen(
            command, cwd=folder, env=env, stdout=log, stderr=subprocess.STDOUT, preexec_fn=enter
        )
        steps, peaks_mb = follow(process, out)
    text = (out / "log").read_text()
    assert process.returncode == 0, f"exit status {process.returncode}\n{text}"
    (first_s, first_read), (last_s, last_read) = steps[0], steps[-1]
    summary = json.loads(min(out.rglob("training.json")).read_text())
    per_step = {"step_s": (last_s - first_s), "read_mb": (last_read - first_read) / MIB}
    return (
        summary
        | {name: one / (len(steps) - 1) for name, one in per_step.items()}
        | {"log": text, "peaks_mb": peaks_mb}
    )


def follow(process, out):
    """Return the time and the bytes read from disk at each step, and each process's peak RSS."""
    steps, peaks_mb = [], {}
    while process.poll() is None:
        time.sleep(0.1)
        with contextlib.suppress(psutil.Error, OSError, TypeError):
            for one in (process, *process.children()):
                status = Path(f"/proc/{one.pid}/status").read_text()
                peaks_mb[one.pid] = int(re.search(r"VmHWM:\s*(\d+)", status)[1]) // 1024
            metrics = min(out.rglob("metrics.jsonl"), default=None)
            if metrics and metrics.read_text().count('"loss"') > len(steps):
                steps.append((time.monotonic(), process.io_counters().read_bytes))
    return steps, sorted(peaks_mb.values(), reverse=True)


def against_the_plan(seen, peak_mb):
    planned_mb = seen["planned_peak_mb"]
    return f"peak RSS {peak_mb} MiB, planned {planned_mb} ({planned_mb / peak_mb - 1:+.1%})"


def show(what, seen, *more):
    figures = [f"{seen['step_s']:.1f} s and {seen['read_mb']:.0f} MiB read a step", *more]
    print(f"{what}: {'; '.join(figures)}; last loss {seen['last_loss']:.6f}")
    print(*(f"  {line}" for line in seen["log"].splitlines() if re.search("A pass|sharded", line)), sep="\n")


def streamed(folder, size_mb):
    limit_mb = size_mb // 2 - 1
    tight = train(folder, limit_mb)
    show(f"Streamed within {limit_mb} MiB", tight, against_the_plan(tight, tight["layout_peak_mb"]))
    for recomputes in (True, False):
        whole = train(folder, gradient_checkpointing=recomputes)
        share = f"streaming has {whole['step_s'] / tight['step_s']:.0%} of that speed"
        show(f"In memory, recomputing: {recomputes}", whole, share, f"peak RSS {whole['peak_memory_mb']} MiB")


def shared(folder, size_mb):
    """Compare what a step reads, when each adapter has so few rows that eight fit in one pass."""
    small = {"batch_size": 1, "max_length": 64, "target_modules": ["q_proj", "v_proj"], "steps": 3}
    for offload, count in itertools.product(("disk", "auto"), (1, 8)):
        sweep = {"sweep": {"seed": list(range(count))}}
        seen = train(folder, size_mb // 2 - 1, sweep, offload=offload, **small)
        show(f"offload: {offload}, {count} x 64 tokens", seen, against_the_plan(seen, seen["layout_peak_mb"]))


def sharded(folder, size_mb):
    own = {"batch_size": 1, "max_length": 128}
    seen = train(folder, job={"resources": {"gpus": 2}}, shard=True, **own)
    settings = AdapterSpec(**USUAL | own | {"base_model": str(folder / "base")})
    answer = estimate(Question.about(settings, "cpu", has_bf16=False), also_recomputed=False)
    gathered = f"with what is gathered, {base_layouts.sharded_mb(answer, 2) / size_mb:.0%} of the weights"
    show("Sharded", seen, gathered, *(against_the_plan(seen, mb) for mb in seen["peaks_mb"][:2]))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (streamed, shared, sharded)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="|".join(parts))
    parser.add_argument("--folder", type=Path, help="keeps the base between runs; it must be on a disk")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        folder = arguments.folder or Path(scratch)
        if not (folder / "base").exists():
            save_model(folder / "base", **SHAPE)
        write_texts(folder / "long.txt", 16, 512, 512)
        size_mb = sum(path.stat().st_size for path in (folder / "base").glob("*.safetensors")) // MIB
        print(f"The base has {size_mb} MiB.", flush=True)
        for name in arguments.parts or parts:
            parts[name](folder, size_mb)
