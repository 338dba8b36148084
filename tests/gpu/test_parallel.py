"""Data-parallel training and the sample store on one real card."""

import contextlib
import gc
import itertools

import pytest
import torch
from torch.testing import assert_close

from gpufleet.hostmemory import Memory
from tests.trainer.parallel import jobs
from tests.trainer.parallel.cluster import Cluster, train
from tests.trainer.parallel.test_auto import paced
from tests.trainer.parallel.test_failures import fault, next_attempt
from trainer.parallel.net.coordinator_client import CoordinatorClient
from trainer.store.cache import SampleCache
from trainer.store.tiers import MemoryTier, in_ram, in_vram

ON_THE_CARD = {"GPUFLEET_SIMULATED": "", "NCCL_SOCKET_IFNAME": "lo"}
CARD = torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        (1, {"backend": "collective"}),
        (2, {"backend": "server"}),
        (2, {"backend": "server", "push": "gradients"}),
    ],
    ids=["NCCL alone", "two ranks share the card", "pushed gradients"],
)
def test_sync_on_the_card_equals_one_process_on_the_cpu(tmp_path, nodes, options):
    # Long enough for the VRAM tier to open, fill and be read.
    cluster, state = train(
        tmp_path, jobs.classifier, nodes, env=ON_THE_CARD, batch_size=8, epochs=4, **options
    )
    assert_close(state, jobs.alone({}, 8 * nodes, 4).state_dict(), atol=1e-4, rtol=0)
    assert {rank["card"] for rank in cluster.account()["ranks"]} == {torch.cuda.get_device_name(0)}


@pytest.mark.parametrize(
    ("nodes", "options"),
    [
        (1, {"policy": "sync", "compression": "bf16"}),
        (1, {"policy": "cadence", "compression": "topk", "topk_ratio": 0.3, "max_anchor": 2}),
        (2, {"policy": "async", "backend": "server", "compression": "bf16", "outer_optimizer": "slowmo"}),
        (2, {"policy": "async", "backend": "server", "push": "gradients"}),
    ],
    ids=str,
)
def test_each_strategy_learns_on_the_card(tmp_path, nodes, options):
    common = {"params": {"samples": 384, "norm": True}, "batch_size": 8, "checkpoint_every": "0s"}
    cluster, _ = train(tmp_path, jobs.classifier, nodes, env=ON_THE_CARD, **common, **options)
    assert cluster.series("eval_accuracy")[-1] > 0.9


def test_a_card_and_a_cpu_train_together_through_the_server_and_outlive_a_third_rank(tmp_path):
    params = {"fault": "kill", "victim": 2, "at": 5, "optimizer": "adamw"}
    options = {"backend": "server", "params": params, "min_nodes": 2, "batch_size": 4, "epochs": 2}
    with Cluster(tmp_path, jobs.classifier, 3, env=ON_THE_CARD, **options) as cluster:
        state = cluster.start(0, 2).start(1, GPUFLEET_SIMULATED="1").succeeds(0, 1)
    assert_close(state, jobs.alone(params, 12, 2).state_dict(), atol=1e-3, rtol=0)


def test_auto_measures_on_the_card_and_changes_its_way_without_losing_a_sample(tmp_path):
    params = {"job": "tally", "samples": 2000, "crawls": 1}
    options = {"policy": "auto", "backend": "server", "batch_size": 2, "epochs": 1}
    cluster, state = train(tmp_path, paced, 2, env=ON_THE_CARD, params=params, **options)
    assert jobs.each_sample_once(state) and cluster.account()["auto"]["ranks"] == [0]


def test_auto_joins_a_card_and_a_cpu_through_the_server(tmp_path):
    params = {"job": "classifier", "samples": 40, "sample_s": 0.2}
    with Cluster(tmp_path, paced, env=ON_THE_CARD, params=params, policy="auto", batch_size=4) as cluster:
        cluster.start(0).start(1, GPUFLEET_SIMULATED="1").succeeds()
    assert cluster.account()["auto"]["backend"] == "server"


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
@pytest.mark.parametrize("policy", ["sync", "auto"])
def test_nccl_is_measured_and_goes_on_without_a_rank_whose_kernel_never_ends(tmp_path, policy):
    params = {"job": "tally", "samples": 600, "hangs": 1, "how": "on the card"}
    options = {"policy": policy, "stall_timeout": "5s", "batch_size": 4, "epochs": 1, "per_node": 2}
    with Cluster(tmp_path, jobs.hanging, 1, env=ON_THE_CARD, params=params, **options) as cluster:
        assert jobs.each_sample_once(cluster.start().succeeds())
        assert "in stuck_in_here" in cluster.log()


def test_every_ranks_optimizer_returns_to_the_card_from_a_checkpoint(tmp_path):
    options = {"policy": "cadence", "backend": "server", "anchor": 3, "max_anchor": 3, "balance": False}
    options |= {"checkpoint_every": "0s", "epochs": 1, "batch_size": 8, "env": ON_THE_CARD}
    params = {"optimizer": "adamw", "samples": 300}
    _, expected = train(tmp_path / "whole", jobs.classifier, 2, params=params, **options)
    with Cluster(tmp_path, jobs.classifier, params=fault("kill", victim=0) | params, **options) as cluster:
        assert all(cluster.start().exit_codes())
    assert_close(
        next_attempt(cluster, jobs.classifier, 2, params=params, **options), expected, atol=1e-6, rtol=0
    )


def test_nccl_is_aborted_and_formed_again_when_the_group_changes(tmp_path):
    params = {"samples": 600}
    with Cluster(
        tmp_path, breaking_its_group, 1, env=ON_THE_CARD, params=params, batch_size=4, epochs=1
    ) as cluster:
        assert jobs.each_sample_once(cluster.start().succeeds())
        assert cluster.account()["generation"] == 2


def breaking_its_group(params):
    """NCCL takes one rank for each card, so there is no peer to lose. The rank reports a break instead."""
    (client,) = [value for value in gc.get_objects() if type(value) is CoordinatorClient]
    built, batches = jobs.tally(params), itertools.count()

    def loss(model, batch):
        if next(batches) == 5:
            client.tell("broken", generation=1, reason="a test")
        return built["loss"](model, batch)

    return built | {"loss": loss}


def test_samples_move_from_pinned_ram_to_vram_and_keep_their_bytes():
    samples = [{"image": torch.randn(3, 5), "label": index} for index in range(50)]
    ram, vram = MemoryTier(2**20, in_ram(pin=True)), MemoryTier(8000, in_vram(CARD))
    with contextlib.closing(SampleCache(samples, ram, None)) as cache:
        for epoch in range(3):
            for index, sample in enumerate(samples):
                image = cache.get(index, CARD)["image"]
                assert image.is_cuda and torch.equal(image.cpu(), sample["image"])
            if epoch == 0:
                cache.open_vram(vram)
    assert all((index in ram) != (index in vram) for index in range(50))
    assert vram.get(0).body.is_cuda and ram.get(49).body.is_pinned()


def test_pinning_stops_where_it_would_eat_the_reserve():
    readings = iter([Memory(9000, 8000, 4000), Memory(9000, 8000, 1000)])
    allocate = in_ram(pin=True, probe=lambda: next(readings))
    assert [allocate(2**20).is_pinned() for _ in range(2)] == [True, False]


def test_a_full_card_closes_the_vram_tier():
    assert in_vram(CARD)(2 * torch.cuda.mem_get_info()[1]) is None
