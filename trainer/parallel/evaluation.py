"""Evaluation of the committed model, shared among the ranks by speed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..errors import TrainingError
from .balancer import apportion
from .job import Job, read_loss
from .policies.base import Policy


def evaluate(job: Job, policy: Policy) -> dict[str, float]:
    """Return the means over the whole `eval_dataset`, the same on every rank."""
    modes = [(module, module.training) for module in job.model.modules()]
    sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    try:
        job.model.eval()
        with policy.committed(), torch.no_grad():
            for name, mean, weight in _measurements(job, policy):
                sums[name][0] += mean * weight
                sums[name][1] += weight
            policy.group.client.activity.in_batch = False
    finally:
        for module, training in modes:
            module.training = training
    parts = policy.group.gather(sums)
    return {
        name: sum(part[name][0] for part in parts if name in part)
        / sum(part[name][1] for part in parts if name in part)
        for name in dict.fromkeys(name for part in parts for name in part)
    }


def _measurements(job: Job, policy: Policy) -> Iterator[tuple[str, float, float]]:
    assert job.eval_dataset is not None
    group, size = policy.group, policy.spec.batch_size
    shares = apportion(len(job.eval_dataset), policy.speeds())
    mine = range(sum(shares[: group.index]), sum(shares[: group.index + 1]))
    for start in range(0, len(mine), size):
        group.view.check()
        group.client.activity.begin_batch("evaluation")
        indices = mine[start : start + size]
        batch = policy.loader.collate([job.eval_dataset[index] for index in indices])
        means = _means(job.evaluate(job.model, batch)) if job.evaluate else {}
        yield from ((name, mean, len(indices)) for name, mean in means.items())
        if job.loss and "loss" not in means:
            loss, weight, figures = read_loss(job.loss(job.model, batch), len(indices))
            if weight:
                yield "loss", float(loss), weight
                yield from ((name, mean, weight) for name, mean in figures.items() if name not in means)


def _means(result: Any) -> dict[str, float]:
    if not isinstance(result, Mapping):
        raise TrainingError(
            f"evaluate returned {type(result).__name__}. Return a dict of the batch's means, by name."
        )
    return {str(name): float(value) for name, value in result.items()}
