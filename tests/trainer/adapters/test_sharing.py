"""An adapter ends up as it would have alone, whoever it shares the base with."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.training import CPU, distance, stock_peft, train
from trainer.adapters import microbatches
from trainer.adapters.base import load_base

TOLERANCE = 2e-4
UNLIKE = [
    {"rank": 4, "lr": 1e-3},
    {"rank": 4, "lr": 1e-2, "alpha": 3},
    {"rank": 16, "max_length": 48, "seed": 1, "steps": 4},
    {"rank": 2, "batch_size": 1, "gradient_accumulation": 5, "max_grad_norm": 0.01},
    {"rank": 8, "batch_size": 20, "steps": None, "epochs": 2},
]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_neox", "gemma2", "qwen3"])
def test_each_adapter_of_a_fused_run_equals_a_stock_peft_loop_and_itself_alone(job, tiny, architecture):
    shared = [job(base_model=tiny(architecture), **own) for own in UNLIKE]
    train(*shared)
    for one, own in zip(shared, UNLIKE, strict=True):
        weights, losses = stock_peft(one)
        assert one.series("loss") == pytest.approx(losses, rel=1e-5)
        assert distance(one.weights, weights) < TOLERANCE
        alone = train(job(base_model=tiny(architecture), **own))
        assert distance(one.weights, alone.weights) < TOLERANCE
        assert one.summary["val_loss"] == pytest.approx(alone.summary["val_loss"], rel=1e-5)


@pytest.mark.parametrize(
    "way", [{"schedule": "round_robin"}, {"schedule": "priority"}, {"gradient_checkpointing": True}]
)
def test_neither_schedule_nor_checkpointing_changes_the_result(job, way):
    owns = [{"target_modules": ["q_proj", "v_proj"]}, {"target_modules": ["down_proj"], "rank": 2}, {}]
    shared = [job(**way, **own, eval_every=2) for own in owns]
    train(*shared)
    assert max(distance(one.weights, stock_peft(one)[0]) for one in shared) < TOLERANCE


@pytest.mark.parametrize(
    ("architecture", "shape"), [("opt", {"ffn_dim": 64, "word_embed_proj_dim": 32}), ("bloom", {})]
)
def test_a_model_whose_blocks_are_called_in_other_ways_fuses_too(job, tiny, architecture, shape):
    shared = [job(base_model=tiny(architecture, **shape), rank=rank) for rank in (2, 4)]
    train(*shared)
    assert max(distance(one.weights, stock_peft(one)[0]) for one in shared) < TOLERANCE


@pytest.mark.parametrize(
    ("way", "most_rows"), [({}, 4), ({"schedule": "round_robin"}, 1), ({"limit_mb": 1}, 1)]
)
def test_adapters_are_fused_unless_told_otherwise_or_memory_is_short(job, way, most_rows):
    shapes, limit_mb = [], way.get("limit_mb")
    own = {"batch_size": 1, "max_length": 50, "validation": 0, "schedule": way.get("schedule")}
    train(*(job(**own) for _ in range(4)), watch=shapes.append, limit_mb=limit_mb)
    assert max(rows for rows, _ in shapes) == most_rows


def test_feed_forward_blocks_skip_padding_and_repeated_openings_with_the_same_result(job, tmp_path):
    rows = [{"system": "Be brief. " * 5, "question": f"{n}?", "answer": "!" * n} for n in range(1, 21)]
    (tmp_path / "alike.json").write_text(json.dumps(rows))
    shared = [
        job(dataset=str(tmp_path / "alike.json"), batch_size=4, seed=seed, rank=4 + seed // 2)
        for seed in range(3)
    ]
    base, batches, seen = load_base(shared[0].config.settings, CPU), [], []
    base.model.model.layers[0].mlp.act_fn.register_forward_pre_hook(
        lambda _, x: seen.append(x[0].shape[:2].numel())
    )
    train(*shared, base=base, watch=batches.append)
    assert sum(seen) < 0.7 * sum(shape.numel() for shape in batches)
    assert max(distance(one.weights, stock_peft(one)[0]) for one in shared) < TOLERANCE


def test_the_priority_schedule_serves_the_worst_validation_loss(job):
    clock = []
    quick, slow = (
        job(folder=name, lr=lr, schedule="priority", eval_every=1) for name, lr in (("q", 1e-2), ("s", 1e-6))
    )
    quick.clock = slow.clock = clock
    train(quick, slow)
    assert "".join(clock) == "qs" + "s" * 5 + "q" * 5


def test_one_that_diverges_is_stopped_or_cant_start_leaves_the_rest_unharmed(job):
    sound, diverging, stopped = job(), job(lr=1e30), job(stop_at=2)
    broken = job(target_modules=["query"])
    train(diverging, sound, stopped, broken)
    assert [one.exit_code for one in (sound, diverging, stopped, broken)] == [0, 1, 143, 1]
    assert "diverged" in diverging.log and "diverged" not in sound.log
    assert not diverging.config.out.exists()
    assert "query matches no layer" in broken.log and "q_proj" in broken.log and "step" not in broken.log
    assert distance(sound.weights, stock_peft(sound)[0]) < TOLERANCE


def test_a_pass_that_runs_out_of_memory_is_cut_smaller_with_the_same_result(job):
    import torch

    def small_card(shape):
        if shape.numel() > most_tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    most_tokens, shared = 200, [job(batch_size=8), job(batch_size=8, rank=2)]
    train(*shared, watch=small_card)
    assert max(distance(one.weights, stock_peft(one)[0]) for one in shared) < TOLERANCE

    most_tokens, short, long = 60, job(max_length=60), job()
    train(short, long, watch=small_card)
    assert (short.exit_code, long.exit_code) == (0, 1)
    assert "CUDA out of memory" in long.log


@pytest.mark.parametrize("own", [{}, {"dropout": 0.2, "lr_schedule": "cosine", "warmup_steps": 2}])
def test_a_resumed_run_equals_an_uninterrupted_one(job, own):
    own = {"steps": 25, "eval_every": 5, **own}
    whole = train(job(**own))
    assert train(job(folder="again", stop_at=7, **own)).exit_code == 143
    assert train(job(folder="again", stop_at=20, **own)).exit_code == 143
    resumed = train(job(folder="again", **own))
    assert "Resuming from the checkpoint of step 20" in resumed.log
    assert distance(resumed.weights, whole.weights) == 0
    assert [resumed.series(name) for name in ("loss", "val_loss")] == [
        whole.series("loss"),
        whole.series("val_loss"),
    ]
    assert resumed.summary["samples"] == whole.summary["samples"]


def test_a_checkpoint_of_other_settings_is_not_resumed(job):
    train(job(folder="reused", stop_at=2))
    assert "starts afresh" in train(job(folder="reused", rank=2)).log


def test_dropout_changes_training_and_survives_gradient_checkpointing(job):
    plain, dropped = train(job()), train(job(dropout=0.5))
    assert distance(dropped.weights, plain.weights) > 0.05
    assert distance(train(job(dropout=0.5, gradient_checkpointing=True)).weights, dropped.weights) < TOLERANCE


def test_early_stopping_halves_a_sweep_at_each_rung_and_keeps_the_best(job):
    rates = [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3]
    sweep = [job(lr=lr, steps=20, config={"early_stopping_group": "s"}) for lr in rates]
    train(*sweep)
    assert [one.summary["steps"] for one in sweep] == [5, 5, 5, 5, 10, 10, 20, 20]
    assert "number 8 of 8" in sweep[0].log
    assert distance(sweep[-1].weights, train(job(lr=rates[-1], steps=20)).weights) < TOLERANCE


def test_peer_losses_in_other_processes_count_too(job, tmp_path):
    (tmp_path / "peer_losses").write_text('{"1": {"far": 0.01}}')
    assert (
        train(
            job(steps=20, config={"early_stopping_group": "s", "peer_losses": tmp_path / "peer_losses"})
        ).summary["steps"]
        == 10
    )


@given(st.lists(st.integers(2, 300), min_size=1, max_size=40), st.integers(1, 2000), st.integers(2, 5))
def test_no_rank_is_dealt_more_than_its_part_of_a_pass(lengths, most, ranks):
    planned = microbatches.cut(lengths, most, 1e9, ranks=ranks)
    assert sorted(row for rows in planned for row in rows) == list(range(len(lengths)))
    for rows in planned:
        assert len(rows) <= ranks or len(rows[::ranks]) * lengths[rows[0]] <= most / ranks


@given(st.lists(st.integers(2, 300), min_size=1, max_size=40), st.integers(1, 2000), st.floats(0, 1e4))
def test_passes_hold_every_row_once_within_the_limit_and_beat_one_row_each(lengths, most, cost):
    planned = microbatches.cut(lengths, most, cost)
    sizes = [len(rows) * max(lengths[row] for row in rows) for rows in planned]
    assert sorted(row for rows in planned for row in rows) == list(range(len(lengths)))
    assert all(size <= most or len(rows) == 1 for size, rows in zip(sizes, planned, strict=True))
    assert sum(sizes) + cost * len(sizes) <= sum(lengths) + cost * len(lengths) + 1e-6
