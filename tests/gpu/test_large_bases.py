"""Streaming a base through a real card, and sharding one over two."""

import gc

import pytest
import torch

from gpufleet.trainer_config import RUNTIME_MB
from tests.support.tiny import save_tiny_model
from tests.support.training import Job, distance, train
from trainer.adapters.base import choose_device, load_outline
from trainer.adapters.job_handles import queued
from trainer.adapters.starting import Resources, engine_for
from trainer.selftest.models import write_texts

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24, "num_attention_heads": 16}
WIDE |= {"num_key_value_heads": 4, "head_dim": 64}
EXPERTS = WIDE | {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.fixture(scope="module", params=[("llama", WIDE), ("qwen3_moe", EXPERTS)], ids=["dense", "experts"])
def usual(request, tmp_path_factory):
    """Settings for a base of about 1.4 GiB."""
    folder = tmp_path_factory.mktemp("large")
    model = save_tiny_model(folder / "base", request.param[0], **request.param[1])
    data = write_texts(folder / "texts.txt", 20, 30, 128)
    return {
        "base_model": str(model),
        "dataset": str(data),
        "precision": "fp32",
        "steps": 4,
        "max_length": 128,
        "rank": 4,
    }


def run(jobs, **given):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    settings = jobs[0].config.settings
    try:
        with engine_for(settings, load_outline(settings), Resources(**given)) as engine:
            engine.run(queued(jobs))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def must_equal_runs_in_memory(jobs, usual, tmp_path):
    for seed, one in enumerate(jobs):
        whole = train(Job(tmp_path / f"whole{seed}", seed=seed, **usual), device=choose_device())
        assert distance(one.weights, whole.weights) < 5e-3


@pytest.mark.parametrize("offload", ["auto", "ram", "disk"])
def test_two_streamed_adapters_keep_to_their_share_and_equal_runs_in_memory(usual, tmp_path, offload):
    jobs = [Job(tmp_path / str(seed), seed=seed, offload=offload, **usual) for seed in range(2)]
    run(jobs, vram_mb=(share_mb := RUNTIME_MB["cuda"] + 900))
    summary = jobs[0].summary
    assert summary["layout"] == "streamed" and summary["layout_peak_mb"] <= share_mb
    assert summary["planned_peak_mb"] == pytest.approx(summary["layout_peak_mb"], rel=0.1)
    must_equal_runs_in_memory(jobs, usual, tmp_path)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a second GPU")
def test_two_sharded_adapters_equal_runs_in_memory(usual, tmp_path):
    jobs = [Job(tmp_path / str(seed), seed=seed, shard=True, **usual) for seed in range(2)]
    run(jobs, cards=2)
    assert "(50%)" in jobs[0].log
    must_equal_runs_in_memory(jobs, usual, tmp_path)
