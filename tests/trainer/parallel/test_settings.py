"""The `ddp:` section, and what a `build` function returns."""

import pytest
import torch
from pydantic import ValidationError

from gpufleet.ddp_spec import DdpSpec
from gpufleet.errors import InvalidInput
from gpufleet.textfiles import load_document
from tests.trainer.parallel import jobs
from trainer.errors import TrainingError
from trainer.parallel.job import Job, loss_and_weight
from trainer.parallel.replica import Replica


def test_the_defaults():
    expected = {
        "policy": "sync",
        "backend": "collective",
        "compression": "none",
        "epochs": 3,
        "batch_size": 32,
    }
    expected |= {"anchor": 10, "max_anchor": 1000, "gamma": 1, "easgd_alpha": 0.5, "liveness": 30}
    expected |= {"outer_lr": 0.7, "outer_momentum": 0.9, "max_grad_norm": None, "max_batch_diff": None}
    expected |= {"vram_max_usage": 0.9, "ram_max_usage": 0.5, "disk_stage_gb": 0}
    assert {name: getattr(DdpSpec(), name) for name in expected} == expected


def test_params_are_typed_and_the_spec_survives_being_stored():
    text = "params: {lr: 1e-4, n: [3, -2], deep: {on: True}, id: 007, name: no, big: 1e999}\nliveness: 5s"
    spec = DdpSpec(**load_document(text))
    assert spec.params == {
        "lr": 1e-4,
        "n": [3, -2],
        "deep": {"on": True},
        "id": "007",
        "name": "no",
        "big": "1e999",
    }
    assert DdpSpec(**spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "async"}, "backend: policy async needs a server"),
        ({"push": "gradients"}, "push: only the parameter server"),
        ({"push": "gradients", "backend": "server", "policy": "cadence"}, "push: policy cadence averages"),
        ({"outer_optimizer": "diloco"}, "outer_optimizer: has an effect only with policy cadence or async"),
        ({"policy": "cadence", "easgd_alpha": 0.2}, "easgd_alpha: has an effect only with policy async"),
        ({"policy": "cadence", "anchor": 20, "max_anchor": 5}, "anchor: is above max_anchor"),
        ({"compression": "topk", "topk_ratio": 0}, "topk_ratio: must be greater than 0"),
        ({"topk_ratio": 0.5}, "topk_ratio: has an effect only with compression topk"),
        ({"policy": "auto", "outer_optimizer": "diloco"}, "outer_optimizer: has an effect only with policy"),
        ({"policy": "auto", "push": "gradients"}, "push: policy auto never pushes"),
        ({"policy": "auto", "balance": False}, "balance: policy auto shares the work"),
        ({"policy": "auto", "compression": "bf16", "topk_ratio": 0.5}, "topk_ratio: has an effect only"),
        ({"stall_timeout": "0s"}, "stall_timeout: is so short"),
        ({"entry": "model.py"}, "entry: 'model.py' names no function"),
        ({"polcy": "sync"}, "did you mean policy?"),
    ],
)
def test_a_combination_that_cannot_work_is_refused_with_the_reason(options, message):
    with pytest.raises(ValidationError) as caught:
        DdpSpec(**options)
    assert message in str(InvalidInput.from_pydantic(caught.value.errors()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"loss": None}, "returned no loss"),
        ({"colate": list}, "Did you mean collate"),
        ({"dataset": iter([])}, "give a map-style data set"),
        ({"dataset": []}, "dataset is empty"),
        ({"eval_dataset": None}, "Give an eval_dataset"),
        ({"optimizer": lambda parameters: None}, "Return a torch.optim.Optimizer"),
        ({"model": torch.nn.Linear(1, 1).requires_grad_(False)}, "no trainable parameters.*weight, bias"),
    ],
)
def test_a_build_that_cannot_train_is_refused_before_the_first_step(change, message):
    with pytest.raises(TrainingError, match=message):
        Replica(Job.from_built(jobs.classifier({}) | change), torch.device("cpu"), None)


@pytest.mark.parametrize("result", [torch.ones(4), 1.5, (torch.ones(()), -1)])
def test_a_loss_must_be_one_value_with_a_sound_weight(result):
    with pytest.raises(TrainingError, match="The loss"):
        loss_and_weight(result, 4)
