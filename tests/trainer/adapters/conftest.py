import functools
import itertools

import pytest
import torch

from tests.support.tiny import save_tiny_model
from tests.support.training import Job, write_sums


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny model."""
    torch.set_num_threads(1)
    return functools.cache(
        lambda *args, **more: str(save_tiny_model(tmp_path_factory.mktemp("m"), *args, **more))
    )


@pytest.fixture
def job(tiny, tmp_path):
    """Makes jobs. Those with the same `folder` are attempts at one job."""
    usual = {"dataset": str(write_sums(tmp_path / "sums.jsonl")), "steps": 6, "batch_size": 3, "lr": 3e-3}
    numbers = itertools.count()

    def make(folder=None, **settings):
        return Job(
            tmp_path / (folder or f"job{next(numbers)}"), **{"base_model": tiny(), **usual, **settings}
        )

    return make
