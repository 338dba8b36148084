"""Every policy and backend, on real ranks."""

import pytest
import torch
from torch.testing import assert_close

from tests.trainer.parallel import jobs
from tests.trainer.parallel.cluster import train
from trainer.parallel.policies import gradients

BACKENDS = ["collective", "server"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_sync_equals_one_process_with_uneven_shares_and_a_last_batch_of_one(tmp_path, backend):
    params = {"slow": [1], "optimizer": "adamw", "own_start": True}
    options = {"backend": backend, "batch_size": 8, "max_batch_size": 8, "epochs": 3, "max_grad_norm": 0.5}
    cluster, state = train(tmp_path, jobs.classifier, nodes=3, params=params, **options)
    expected = jobs.alone(params, global_batch=24, epochs=3, max_grad_norm=0.5)
    assert_close(state, expected.state_dict(), atol=1e-5, rtol=0)
    assert len({round(rank["share"], 2) for rank in cluster.account()["ranks"]}) > 1

    inputs, labels, _ = jobs.blobs(101, seed=2).tensors
    loss = torch.nn.functional.cross_entropy(expected(inputs), labels).item()
    assert cluster.series("eval_loss")[-1] == pytest.approx(loss, abs=1e-5)
    assert [line["step"] for line in cluster.metrics("eval_accuracy")] == [9, 18, 27]


def in_small_buckets(params):
    gradients.BUCKET_VALUES = 4
    built = jobs.classifier(params)
    if params.get("all_used"):
        built["model"].never_used.requires_grad_(False)
    return built


@pytest.mark.parametrize(
    ("options", "all_used"),
    [
        ({"backend": "collective"}, True),
        ({"backend": "server"}, False),
        ({"backend": "server", "push": "gradients"}, True),
        ({"backend": "collective", "compression": "topk", "topk_ratio": 1}, True),
    ],
    ids=str,
)
def test_sync_weighs_ranks_by_their_tokens(tmp_path, options, all_used):
    params = {"tokens": True, "slow": [0], "all_used": all_used}
    common = {"params": params, "batch_size": 2, "epochs": 1, "seed": 5, "max_grad_norm": 0.7}
    _, state = train(tmp_path, in_small_buckets, **common, **options)
    assert_close(state, jobs.alone(params, 4, 1, max_grad_norm=0.7, seed=5).state_dict(), atol=1e-5, rtol=0)


def test_two_nodes_of_two_ranks_equal_one_process(tmp_path):
    cluster, state = train(tmp_path, jobs.classifier, per_node=2, batch_size=4, epochs=1)
    assert_close(state, jobs.alone({}, 16, 1).state_dict(), atol=1e-5, rtol=0)
    assert [rank["node"] for rank in cluster.account()["ranks"]] == ["host0", "host0", "host1", "host1"]
    assert [path.name for path in cluster.home(1).rglob("*") if path.is_file()] == ["log"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_cadence_that_averages_every_step_is_sync_for_plain_sgd(tmp_path, backend):
    options = {"policy": "cadence", "anchor": 1, "max_anchor": 1, "balance": False, "backend": backend}
    params = {"samples": 64, "lr": 0.3}
    _, state = train(tmp_path, at_constant_lr, params=params, batch_size=8, epochs=2, **options)
    _, expected = train(tmp_path / "sync", at_constant_lr, nodes=1, params=params, batch_size=16, epochs=2)
    assert_close(state, expected, atol=1e-5, rtol=0)


def at_constant_lr(params):
    return jobs.classifier(params) | {"lr_scheduler": None}


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "sync", "compression": "bf16"},
        {"policy": "sync", "backend": "server", "compression": "topk", "topk_ratio": 0.1},
        {"policy": "cadence", "compression": "topk", "topk_ratio": 0.2, "max_anchor": 2},
        {"policy": "cadence", "outer_optimizer": "diloco", "compression": "bf16", "max_anchor": 4},
        {"policy": "cadence", "backend": "server", "outer_optimizer": "slowmo", "max_batch_diff": 2},
        {"policy": "async", "backend": "server", "compression": "bf16", "max_anchor": 4, "max_batch_diff": 3},
        {"policy": "async", "backend": "server", "compression": "topk", "topk_ratio": 0.2, "max_anchor": 2},
        {"policy": "async", "backend": "server", "push": "gradients", "max_staleness": 0},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_every_strategy_learns(tmp_path, options):
    params = {"samples": 384, "norm": True, "slow": [1]}
    cluster, state = train(tmp_path, jobs.classifier, params=params, batch_size=8, epochs=2, **options)
    assert cluster.series("eval_accuracy")[-1] > 0.9
    assert cluster.series("step")[-1] == cluster.series("total_steps")[-1] == 48
    assert cluster.series("lr")[-1] < 0.05
    assert state["body.1.running_mean"].abs().sum() > 0
    assert bool(cluster.series("error_norm")) == ("compression" in options)


@pytest.mark.parametrize(
    "options",
    [
        {"policy": "cadence"},
        {"policy": "async", "backend": "server", "max_overshoot": 3, "easgd_alpha": 1},
        {"policy": "async", "backend": "server", "push": "gradients"},
    ],
    ids=str,
)
def test_the_fast_rank_does_more_of_each_window_and_no_sample_is_left_out(tmp_path, options):
    params = {"samples": 2001, "slow": [1]}
    cluster, state = train(tmp_path, jobs.tally, params=params, batch_size=8, epochs=1, **options)
    assert jobs.each_sample_once(state)
    fast, slow = cluster.account()["ranks"]
    assert fast["share"] > slow["share"] > 0
    assert fast["share"] + slow["share"] == pytest.approx(1)


def test_a_rank_is_paused_max_batch_diff_steps_ahead(tmp_path):
    options = {"policy": "cadence", "max_batch_diff": 2, "batch_size": 4, "epochs": 1}
    train(tmp_path, noting_steps, params={"samples": 80, "slow": [1]}, **options)
    order = (tmp_path / "steps").read_text()
    assert max(order[:n].count("0") - order[:n].count("1") for n in range(len(order))) <= 2


def noting_steps(params):
    built = jobs.tally(params)

    def loss(model, batch):
        result = built["loss"](model, batch)
        with jobs.marker("steps").open("a") as file:
            file.write(str(jobs.node()))
        return result

    return built | {"loss": loss}


def test_blending_moves_a_replica_halfway_to_the_consensus(tmp_path):
    # Each sample's rank holds 1 and the consensus 1/2, so the rank blends to 3/4 and the other to 1/4.
    options = {"policy": "async", "backend": "server", "max_anchor": 1, "max_overshoot": 0, "balance": False}
    train(tmp_path, noting_values, params={"samples": 4}, batch_size=1, epochs=1, **options)
    for node in (0, 1):
        assert sorted(torch.load(tmp_path / f"values {node}").tolist()) == [0, 0, 0.25, 0.75]


def noting_values(params):
    def loss(model, batch):
        torch.save(model.seen.detach(), jobs.marker(f"values {jobs.node()}"))
        return model(batch[0])

    return jobs.tally(params) | {"loss": loss}


def test_steps_end_training_mid_epoch_and_the_account_adds_up(tmp_path):
    cluster, state = train(tmp_path, jobs.classifier, batch_size=8, steps=17, eval_every=5)
    assert [line["step"] for line in cluster.metrics("eval_loss")] == [5, 10, 13, 15, 17]
    account = cluster.account()
    assert set(account) == {
        *(
            "ranks",
            "elapsed_s",
            "generation",
            "anchor",
            "divergence",
            "lost_nodes",
            "hung_nodes",
            "released_nodes",
            "auto",
        ),
        *("together_samples_per_s", "fastest_alone_samples_per_s"),
    }
    trainable = sum(value.nbytes for name, value in state.items() if not name.startswith("frozen"))
    for rank in account["ranks"]:
        assert rank["alive"] and rank["bytes_sent"] > 17 * trainable
        spent_s = rank["compute_s"] + rank["average_s"] + rank["idle_s"]
        assert spent_s == pytest.approx(account["elapsed_s"], rel=0.25)


def with_a_large_frozen_base(params):
    built = jobs.classifier(params)
    built["model"].base = torch.nn.Linear(1000, 1000).requires_grad_(False)
    built["model"].register_buffer("mask", torch.full((50, 50), -torch.inf))
    built["model"].head.bfloat16().register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
    return built


def test_frozen_parameters_neither_travel_nor_are_checkpointed(tmp_path):
    options = {"policy": "cadence", "backend": "server", "checkpoint_every": "0s", "max_anchor": 1}
    cluster, state = train(tmp_path, with_a_large_frozen_base, params={"own_start": True}, **options)
    assert sum(rank["bytes_sent"] for rank in cluster.account()["ranks"]) < 100_000
    assert 0 < sum(path.stat().st_size for path in cluster.home().glob("checkpoint/*/*")) < 100_000
    assert state["head.weight"].dtype == torch.bfloat16 and state["mask"].isinf().all()
