"""Training adapters in this process, and the stock PEFT loop that they must equal."""

import contextlib
import functools
import json
import queue
import random

import peft
import torch
import transformers
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import TrainerConfig
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.data import Data
from trainer.adapters.engine import Engine
from trainer.adapters.job_handles import JobHandle
from trainer.adapters.replica import Replica
from trainer.parallel.node import run_node

CPU = torch.device("cpu")


def write_sums(path, count=60):
    """Questions and answers of many lengths."""
    chance = random.Random(0)
    terms = [[chance.randrange(100) for _ in range(chance.randrange(2, 9))] for _ in range(count)]
    rows = [
        {"question": " + ".join(map(str, row)), "answer": f"It is {sum(row)}{'!' * row[0]}"} for row in terms
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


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


class Job(JobHandle):
    def __init__(self, folder, stop_at=None, config=(), **settings):
        folder.mkdir(parents=True, exist_ok=True)
        places = {"out": folder / "out", "checkpoints": folder / "checkpoints", "metrics": folder / "metrics"}
        spec = AdapterSpec(**settings)
        super().__init__(
            TrainerConfig(
                job=folder.name, name="test", settings=spec, folder=folder, **places, **dict(config)
            )
        )
        self.log, self.points, self.exit_code, self._stop_at = "", [], None, stop_at
        self.clock = []
        """Jobs that share one list note in it the order of their steps."""

    def say(self, text):
        self.log += f"{text}\n"

    def leave(self, exit_code):
        self.exit_code = exit_code

    def report(self, *points):
        self.points += points
        self.clock += [self.config.job for point in points if "loss" in point]
        if points[-1]["step"] == self._stop_at:
            self.stop.set()

    def series(self, name):
        return [point[name] for point in self.points if name in point]

    @property
    def weights(self):
        assert self.exit_code == 0, self.log
        return load_file(self.config.out / "adapter_model.safetensors")

    @property
    def summary(self):
        assert self.exit_code == 0, self.log
        return json.loads((self.config.out / "training.json").read_text())


def train(*jobs, device=CPU, limit_mb=None, watch=None, base=None):
    """`watch` is called with the shape of each batch that goes through the model."""
    settings = jobs[0].config.settings
    base = base or load_base(settings, device)
    engine, incoming = Engine(base, settings.schedule, limit_mb), queue.Queue()
    if watch:
        base.model.get_input_embeddings().register_forward_pre_hook(lambda _, given: watch(given[0].shape))
    for job in (*jobs, None):
        incoming.put(job)
    engine.run(incoming)
    return jobs[0]


def run_replicas(config, spec):
    """One node of an adapter job on several cards, for a test cluster's `run`."""
    replica = Replica(config)
    return run_node(replica.build, spec, replica.save, config.out, replica.hooks)


def allocated_peak_mb(job, base=None):
    """What training takes beyond the base, by the allocator's own record and not by the estimate's count."""
    base = base or load_base(job.config.settings, CPU)
    if base.device.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        assert train(job, base=base).exit_code == 0, job.log
        return (torch.cuda.max_memory_allocated() - before) / 2**20
    with torch.profiler.profile(profile_memory=True) as profile:
        assert train(job, base=base).exit_code == 0, job.log
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(changes, key=lambda event: event.start_ns()):
        peak = max(peak, live := live + event.nbytes())
    return peak / 2**20


@functools.cache
def _outline(base_model):
    return load_outline(AdapterSpec(base_model=base_model, dataset="none"))


def stock_peft(job, device=CPU):
    """The weights and losses of a plain PEFT loop over the job's batches."""
    settings = job.config.settings
    data = Data(settings, job.config.folder, _outline(settings.base_model))
    base = transformers.AutoModelForCausalLM.from_pretrained(settings.base_model)
    config = peft.LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=settings.target_modules or "all-linear",
        use_rslora=settings.use_rslora,
        modules_to_save=settings.modules_to_save or None,
        fan_in_fan_out=base.config.model_type == "gpt2",
    )
    torch.manual_seed(settings.seed)
    model = peft.get_peft_model(base, config).to(device).eval()
    trained = [weights for weights in model.parameters() if weights.requires_grad]
    optimizer, losses = torch.optim.AdamW(trained, settings.lr), []
    for step in range(settings.total_steps(data.examples)):
        batch = padded([data.sample(number) for number in data.numbers(step)])
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, settings.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {key: value.cpu() for key, value in peft.get_peft_model_state_dict(model).items()}, losses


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


def padded(samples):
    def pad(rows, value):
        tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
        return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=value)

    ids, scored = pad([one.ids for one in samples], 0), pad([one.mask for one in samples], 0).bool()
    mask = pad([[1] * len(one) for one in samples], 0)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(~scored, -100)}


def distance(weights, reference):
    """Relative to what training changed: the B matrices start at zero."""
    assert weights.keys() == reference.keys()
    learned = torch.cat([value.flatten() for key, value in reference.items() if "lora_B" in key]).norm()
    return (
        torch.cat([(weights[key] - reference[key]).flatten() for key in reference]).norm() / learned
    ).item()
