"""What the data-parallel benchmarks share: the examples, and stock DistributedDataParallel to compare with.

Both sides run the same `build`, and are timed from rank 0's first batch to the end of its training.
"""

import contextlib
import ctypes
import math
import os
import runpy
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, default_collate

from gpufleet.ddp_spec import DdpSpec
from tests.support.netns import Network
from tests.trainer.parallel.cluster import Cluster
from trainer.parallel.job import Job, loss_and_weight
from trainer.parallel.node import run_node, save_state_dict

EXAMPLES = Path(__file__).parents[1] / "examples" / "ddp" / "code"
_first_batch_s: list[float] = []


@dataclass(frozen=True)
class Result:
    seconds: float
    quality: dict[str, float]
    bytes_sent: int


def example(name: str, params: dict[str, Any]) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["build"](params)


def keep_freed_memory() -> None:
    """Keep freed memory, as a card's allocator does. Otherwise page faults take up to a third of a step."""
    trim_threshold, mmap_threshold = -1, -3
    ctypes.CDLL(None).mallopt(trim_threshold, 1024**3)
    ctypes.CDLL(None).mallopt(mmap_threshold, 32 * 1024**2)


def _timed_example(name: str, params: dict[str, Any]) -> dict[str, Any]:
    keep_freed_memory()
    built = example(name, params)

    def loss(model: torch.nn.Module, batch: Any) -> Any:
        if not _first_batch_s:
            _first_batch_s.append(time.monotonic())
        return built["loss"](model, batch)

    return built | {"loss": loss, "eval_dataset": None, "evaluate": None}


def _save(model: torch.nn.Module, folder: Path) -> None:
    seconds = time.monotonic() - _first_batch_s[0]
    folder.mkdir(exist_ok=True)
    (folder / "seconds").write_text(str(seconds))
    save_state_dict(model, folder)


def ours(build: Callable[..., Any], spec: DdpSpec) -> int:
    return run_node(build, spec, _save)


def stock(build: Callable[..., Any], spec: DdpSpec) -> int:
    """Run the loop of PyTorch's own tutorial, with every default."""
    rank, size = int(os.environ["NODE_RANK"]), int(os.environ["NNODES"])
    dist.init_process_group("gloo", rank=rank, world_size=size)
    torch.manual_seed(spec.seed)
    job = Job.from_built(build(spec.params))
    model = torch.nn.parallel.DistributedDataParallel(job.model)
    sampler = DistributedSampler(job.dataset, seed=spec.seed)
    loader = DataLoader(job.dataset, spec.batch_size, sampler=sampler)
    steps = spec.steps or math.ceil(spec.epochs * len(loader))
    optimizer = job.make_optimizer(list(model.parameters()))
    scheduler = job.make_scheduler(optimizer, steps)
    dist.barrier()
    for epoch in range(math.ceil(steps / len(loader))):
        sampler.set_epoch(epoch)
        for _, batch in zip(range(steps - epoch * len(loader)), loader, strict=False):
            loss_and_weight(job.loss(model, batch), 1)[0].backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    if rank == 0:
        _save(job.model, Path(os.environ["GPUFLEET_OUTPUT_DIR"]))
    dist.barrier()
    # Tearing down DDP's reducer together with its gloo group can deadlock.
    os._exit(0)


def on_own_core(run: Callable[..., int], build: Callable[..., Any], spec: DdpSpec) -> int:
    """Run a rank on a core of its own, so that as on separate hosts it never takes the other's time."""
    os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[int(os.environ["NODE_RANK"])]])
    return run(build, spec)


@contextlib.contextmanager
def two_nodes(
    name: str, run: Callable[..., int], slowed_by: Path | None = None, **options: Any
) -> Iterator[Cluster]:
    """Start two nodes, the second in the control group `slowed_by`."""
    env = {"XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", "")}
    run = partial(on_own_core, run)
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster(Path(folder), partial(_timed_example, name), run=run, env=env, **options) as cluster,
    ):
        yield cluster.start(0).start(1, cgroup=slowed_by)


def measure(name: str, run: Callable[..., int], network: Network | None = None, **options: Any) -> Result:
    before = network.bytes_sent() if network else 0
    with two_nodes(name, run, network=network, **options) as cluster:
        state = cluster.succeeds(timeout_s=240)
        seconds = float((cluster.home() / "output" / "seconds").read_text())
    return Result(seconds, _quality(name, state), network.bytes_sent() - before if network else 0)


@torch.no_grad()
def _quality(name: str, state: dict[str, torch.Tensor]) -> dict[str, float]:
    job = Job.from_built(example(name, {}))
    job.model.load_state_dict(state)
    job.model.eval()
    batch = default_collate([job.eval_dataset[index] for index in range(len(job.eval_dataset))])
    means = job.evaluate(job.model, batch) if job.evaluate else {"loss": job.loss(job.model, batch)[0]}
    return {key: float(value) for key, value in means.items()}
