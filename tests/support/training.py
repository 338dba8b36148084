"""Training adapters in this process, and the stock PEFT loop that they must equal."""

import contextlib
import functools
import json
import random

import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpufleet.adapter_spec import AdapterSpec
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.data import Data
from trainer.adapters.engine import Engine
from trainer.adapters.job_handles import queued
from trainer.adapters.offload.choosing import load_to_fit
from trainer.adapters.replica import Replica
from trainer.parallel.node import run_node
from trainer.selftest import runs
from trainer.selftest.models import write_sums as write_sums
from trainer.selftest.stock import distance as distance
from trainer.selftest.stock import padded as padded
from trainer.selftest.stock import train_with_peft

CPU = torch.device("cpu")


def write_preferences(path, count=24, as_chats=False):
    """Sums with a right and a wrong answer, either of which may be the longer."""
    chance, rows = random.Random(0), []
    for _ in range(count):
        terms = [chance.randrange(100) for _ in range(chance.randrange(2, 9))]
        row = {
            "prompt": " + ".join(map(str, terms)) + " =",
            "chosen": f"It is {sum(terms)}{'!' * (terms[0] % 20)}",
            "rejected": f"No idea{'.' * (terms[1] % 30)}",
        }
        roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
        rows.append({key: [{"role": roles[key], "content": row[key]}] for key in row} if as_chats else row)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


class Job(runs.Run):
    def __init__(self, *args, **settings):
        super().__init__(*args, **settings)
        self.clock = []
        """Jobs that share one list note in it the order of their steps."""

    def report(self, *points):
        self.clock += [self.config.job for point in points if "loss" in point]
        super().report(*points)


def train(*jobs, device=CPU, limit_mb=None, watch=None, base=None):
    """`watch` is called with the shape of each batch that goes through the model."""
    settings = jobs[0].config.settings
    if base is None and settings.streams:
        base = load_to_fit(settings, load_outline(settings), device, limit_mb, limit_mb)
    base = base or load_base(settings, device)
    engine = Engine(base, settings.schedule, limit_mb)
    if watch:
        base.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: watch(given[0].shape))
    engine.run(queued(jobs))
    return jobs[0]


def run_replicas(config, spec):
    """One node of an adapter job on several cards, for a test cluster's `run`."""
    replica = Replica(config)
    return run_node(replica.build, spec, replica.save, config.out, replica.hooks)


def allocated_peak_mb(job, base=None):
    return runs.allocated_peak_mb(job, base or load_base(job.config.settings, CPU))


@functools.cache
def _outline(base_model):
    return load_outline(AdapterSpec(base_model=base_model, dataset="none"))


def stock_peft(job, device=CPU):
    """The weights and losses of a plain PEFT loop over the job's batches."""
    settings = job.config.settings
    data = Data(settings, job.config.folder, _outline(settings.base_model))
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.base_model)
    trained = train_with_peft(model, settings, data, device)
    return trained.weights, trained.losses


@contextlib.contextmanager
def recording_gradients():
    """Gives a dict that gets, by learning rate, the gradients at each step of any optimizer, as one vector.

    Weights are ordered as an adapter of ours has them: every A, then every B.
    """
    recorded = {}

    def record(optimizer, *_):
        weights = [one for group in optimizer.param_groups for one in group["params"]]
        ordered = weights if weights[0].ndim == 1 else weights[::2] + weights[1::2]
        vector = torch.cat([one.grad.flatten() for one in ordered])
        recorded.setdefault(optimizer.param_groups[0]["lr"], []).append(vector)

    with register_optimizer_step_pre_hook(record):
        yield recorded
