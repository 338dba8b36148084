"""A base that is sharded over ranks, through FSDP2 on gloo, trains as one in memory does."""

import json
import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from tests.support.training import CPU, distance, train, write_preferences
from tests.support.waiting import until
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.job_handles import queued
from trainer.adapters.offload import sharding
from trainer.adapters.offload.sharded_passes import Follower
from trainer.adapters.offload.weight_files import WeightFile
from trainer.adapters.starting import Resources, engine_for
from trainer.errors import TrainingError
from worker.host.ports import free_port

pytestmark = pytest.mark.slow
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


@pytest.fixture(autouse=True)
def on_one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr("trainer.adapters.offload.sharding.give_back_freed_memory", list)


def test_a_mixture_of_experts_equals_runs_in_memory_shared_and_resumed_at_another_size(job, tiny, tmp_path):
    usual = {"base_model": tiny("qwen3_moe", **EXPERTS), "steps": 4, "max_length": 64, "validation": 3}
    owns = [
        {"dropout": 0.1, "batch_size": 5},
        {"method": "dpo", "dataset": str(write_preferences(tmp_path / "pairs.jsonl")), "batch_size": 1},
        {"target_modules": ["1.self_attn.o_proj"], "batch_size": 1, "steps": 6},
    ]
    train(job("own0", stop_at=2, **usual | owns[0]))
    sharded = [
        job(f"own{n}", stop_at=2 * n or None, shard=True, **usual | own) for n, own in enumerate(owns[:2])
    ]
    sharded.append(job(shard=True, **usual | owns[2]))
    settings = sharded[0].config.settings
    with engine_for(settings, load_outline(settings), Resources(cards=2)) as engine:
        engine.run(queued(sharded))
    assert (
        "Resuming" in sharded[0].log
        and "sharded over 2 ranks" in sharded[0].log
        and "(50%)" in sharded[0].log
    )
    sharded[1] = train(job("own1", **usual | owns[1]))
    assert "Resuming" in sharded[1].log
    for one, own in zip(sharded, owns, strict=True):
        whole = train(job(**usual | own))
        assert distance(one.weights, whole.weights) < 1e-3
        assert one.series("val_loss") == pytest.approx(whole.series("val_loss"), rel=1e-4)


def test_two_nodes_stop_with_a_checkpoint_that_one_card_goes_on_from_with_the_same_batches(job, tmp_path):
    own = {"steps": 100_000, "max_length": 64, "validation": 0, "batch_size": 2}
    config = job("gang", shard=True, config={"batch_cards": 2}, **own).config
    (tmp_path / "config").write_text(config.model_dump_json())
    env = os.environ | {"NNODES": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env |= {"GPUFLEET_ATTEMPT_KEY": "key", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "trainer.adapters.sharded", tmp_path / "config"]
    with ExitStack() as stack:
        nodes = [subprocess.Popen(command, env=env | {"NODE_RANK": str(node)}) for node in range(2)]
        for node in nodes:
            stack.callback(node.kill)
        until(lambda: config.metrics.exists() and "loss" in config.metrics.read_text(), timeout_s=240)
        for node in nodes:
            node.send_signal(signal.SIGTERM)
        assert [node.wait(120) for node in nodes] == [143, 143]
    last = json.loads(config.metrics.read_text().splitlines()[-1])["step"] + 2
    resumed, whole = job("gang", stop_at=last, **own), job(stop_at=last, **own | {"batch_size": 4})
    states = [next(train(one).config.checkpoints.glob("*/state.safetensors")) for one in (resumed, whole)]
    ours, theirs = ({"lora_B": load_file(state)["b"]} for state in states)
    assert "Resuming" in resumed.log and distance(ours, theirs) < 1e-2


def test_a_follower_recomputes_when_rank_0_does(job):
    base, seen = load_base(job().config.settings, CPU), []
    order = {"work": "train", "recomputes": True, "live": [], "new": [], "loras": [], "rows": []}
    follower = Follower(base, SimpleNamespace(receive=iter([order, 0]).__next__))
    follower._take_part = lambda *_: seen.append(base.recomputes)
    assert (follower.follow(), seen) == (0, [True])


def test_ranks_with_other_weights_under_one_name_are_refused(job, tiny):
    settings = job(shard=True).config.settings
    theirs = sharding._digest([WeightFile(Path(tiny(initializer_range=0.03), "model.safetensors"))])
    peer = iter([0, theirs, -theirs])
    ranks = SimpleNamespace(device=CPU, on_this_node=1, least=lambda own: min(own, next(peer)))
    with pytest.raises(TrainingError, match="the nodes have different weights"):
        sharding.load_sharded(settings, load_outline(settings), ranks, None)


def test_one_card_is_told_that_it_cant_shard(job):
    settings = job(shard=True).config.settings
    with pytest.raises(TrainingError, match="needs 2 cards"), engine_for(settings, None, Resources(cards=1)):
        pass
