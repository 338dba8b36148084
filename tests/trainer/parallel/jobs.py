"""Small jobs whose right result is known, and the same training in one plain process to compare with."""

import contextlib
import ctypes
import itertools
import math
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset, default_collate


def node():
    return int(os.environ.get("NODE_RANK", 0))


def marker(name):
    return Path(os.environ["SHARED_FOLDER"]) / name


def wait_for(name):
    while not marker(name).exists():
        time.sleep(0.01)


def misbehaving(loss, params):
    """`slow` nodes sleep for each sample, and `fault` strikes the `victim` node at its batch number `at`.

    A victim that was timed while it waited for a core may never be given that many batches. So it is also
    struck, wherever it is, once another node has had twice as many.
    """
    batches, striking = itertools.count(1), threading.Lock()

    def strike():
        if striking.acquire(blocking=False):
            _strike(params["fault"])

    def strike_when_overdue():
        wait_for("overdue")
        strike()

    def wrapped(model, batch):
        if node() in params.get("slow", ()):
            time.sleep(0.001 * len(batch[0]))
        if "dawdle_until" in params and not marker(params["dawdle_until"]).exists():
            time.sleep(0.02)
        if (number := next(batches)) == 1 and "SHARED_FOLDER" in os.environ:
            marker(f"node {node()} trains").touch()
        if params.get("at") and node() == params["victim"]:
            if number == 1 and params["fault"] != "raise":
                threading.Thread(target=strike_when_overdue, daemon=True).start()
            if number == params["at"]:
                strike()
        if number > 2 * (params.get("at") or math.inf) and not marker("struck").exists():
            marker("overdue").touch()
            time.sleep(0.5)
        if params.get("fault") == "pause" and marker("struck").exists():
            wait_for("go on")
        return loss(model, batch)

    return wrapped


def _strike(fault):
    marker("struck").write_text(str(time.monotonic()))
    if fault == "raise":
        raise KeyError("a bug")
    if fault == "pause":
        wait_for("go on")
    elif fault == "terminate":
        os.kill(os.getppid(), signal.SIGTERM)
        time.sleep(0.2)
    elif fault == "kill rank":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        os.killpg(0, {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault])


class Classifier(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32) if norm else nn.Identity(), nn.Tanh())
        self.head = nn.Linear(32, 3)
        self.never_used = nn.Linear(2, 2)

    def forward(self, inputs):
        return self.head(self.body(self.frozen(inputs)))


def blobs(count, seed):
    centres = 2 * torch.randn(3, 8, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=generator)
    # The third column stands for a sample's tokens. Some have none.
    tokens = torch.randint(4, (count,), generator=generator).float()
    return TensorDataset(centres[labels] + torch.randn(count, 8, generator=generator), labels, tokens)


def _mean_loss(model, batch):
    return cross_entropy(model(batch[0]), batch[1])


def _token_loss(model, batch):
    losses = cross_entropy(model(batch[0]), batch[1], reduction="none")
    return (losses * batch[2]).sum() / batch[2].sum(), batch[2].sum()


def _accuracy(model, batch):
    return {"accuracy": (model(batch[0]).argmax(1) == batch[1]).float().mean()}


def classifier(params):
    torch.manual_seed(0)
    model = Classifier(params.get("norm"))
    if params.get("own_start"):
        nn.init.normal_(model.head.weight, generator=torch.Generator().manual_seed(node()))
    lr = params.get("lr", 0.1)
    optimizers = {
        "sgd": lambda parameters: torch.optim.SGD(parameters, lr=lr),
        "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=lr / 10, weight_decay=0.1),
    }
    return {
        "model": model,
        "dataset": blobs(params.get("samples", 193) + params.get("more_by_node", 0) * node(), seed=1),
        "loss": misbehaving(_token_loss if params.get("tokens") else _mean_loss, params),
        "optimizer": optimizers[params.get("optimizer", "sgd")],
        "lr_scheduler": lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps),
        "eval_dataset": blobs(101, seed=2),
        "evaluate": _accuracy,
    }


def alone(params, global_batch, epochs, max_grad_norm=math.inf, seed=0):
    """The classifier, trained by a loop that shares no code with the engine."""
    built = classifier(params | {"slow": (), "at": None})
    model, dataset = built["model"], built["dataset"]
    optimizer = built["optimizer"]([p for p in model.parameters() if p.requires_grad])
    scheduler = built["lr_scheduler"](optimizer, epochs * math.ceil(len(dataset) / global_batch))
    for epoch in range(epochs):
        order = torch.randperm(len(dataset), generator=torch.Generator().manual_seed(seed + epoch))
        for indices in order.split(global_batch):
            loss = built["loss"](model, default_collate([dataset[index] for index in indices]))
            loss, weight = loss if isinstance(loss, tuple) else (loss, 1)
            if weight:
                loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return model


class Tally(nn.Module):
    """The model itself shows what it was trained on, whatever the sample tracker says.

    `seen[i]` rises when sample i is trained on, and `again[i]` if the model already held it by then.
    """

    def __init__(self, samples):
        super().__init__()
        self.seen = nn.Parameter(torch.zeros(samples))
        self.again = nn.Parameter(torch.zeros(samples))

    def forward(self, indices):
        seen = self.seen[indices]
        return -(seen + self.again[indices] * (seen.detach() > 0)).mean()


def tally(params):
    return {
        "model": Tally(params["samples"]),
        "dataset": TensorDataset(torch.arange(params["samples"])),
        "loss": misbehaving(lambda model, batch: model(batch[0]), params),
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=1),
    }


def each_sample_once(state):
    return bool((state["seen"] > 0).all() and (state["again"] == 0).all())


def rank():
    """A node's ranks are its process's children, which are numbered from 1."""
    local_rank = int(multiprocessing.current_process().name.rpartition(":")[2]) - 1
    return node() * int(os.environ["PET_NPROC_PER_NODE"]) + local_rank


def stuck_in_here(how):
    marker("struck").touch()
    if how == "in Python":
        # As a loader that retries does.
        while not marker("go on").exists():
            with contextlib.suppress(Exception):
                wait_for("go on")
    elif how == "holding the GIL":
        sum(itertools.repeat(0))
    elif how == "on the card":
        torch.cuda._sleep(2**50)
        torch.cuda.synchronize()
    else:
        # Like a call into the driver: it lets go of the GIL, and no signal ends it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGURG])
        ctypes.CDLL(None).sleep(1000)


def hanging(params):
    """The rank `hangs` gets stuck in its loss function, at its second batch."""
    built, batches = {"tally": tally, "classifier": classifier}[params["job"]](params), itertools.count(1)

    def loss(model, batch):
        if next(batches) == 2 and rank() == params["hangs"]:
            stuck_in_here(params["how"])
        return built["loss"](model, batch)

    return built | {"loss": loss}
