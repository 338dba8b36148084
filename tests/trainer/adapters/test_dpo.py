"""DPO on the shared base, with TRL's DPOTrainer as the reference."""

import json
import math

import peft
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.trainer_config import Question
from tests.support.training import (
    CPU,
    allocated_peak_mb,
    distance,
    recording_gradients,
    stock_peft,
    train,
    write_preferences,
)
from trainer.adapters import microbatches
from trainer.adapters.base import load_base
from trainer.adapters.data import Data
from trainer.adapters.estimate import estimate
from trainer.adapters.objectives import Row
from trainer.adapters.references import References, dpo_of
from trainer.adapters.scoring import Scorer

TOLERANCE = 2e-4
# Every step takes all six pairs, so that the order in which TRL draws them doesn't matter.
WHOLE_BATCHES = {"steps": 3, "batch_size": 6, "validation": 0, "max_grad_norm": 1e6}
TRL_NAMES = {"loss": "loss", "reward_margin": "rewards/margins", "reward_accuracy": "rewards/accuracies"}


@pytest.fixture
def dpo(job, tmp_path):
    pairs = str(write_preferences(tmp_path / "pairs.jsonl"))
    return lambda **own: job(**{"method": "dpo", "dataset": pairs, **own})


def run_trl(job):
    """The figures and the gradients of each step of TRL's trainer, on the job's file."""
    # Imported here, so that a run that leaves these tests out doesn't pay for it.
    import datasets
    import trl

    settings, start = job.config.settings, job.config.start_from
    with open(settings.dataset) as file:
        rows = datasets.Dataset.from_list([json.loads(line) for line in file])
    model = transformers.AutoModelForCausalLM.from_pretrained(settings.base_model)
    lora = peft.LoraConfig(r=settings.rank, lora_alpha=2 * settings.rank, target_modules="all-linear")
    arguments = trl.DPOConfig(
        job.config.folder / "trl",
        beta=settings.beta,
        learning_rate=settings.lr,
        lr_scheduler_type="constant",
        weight_decay=settings.weight_decay,
        max_grad_norm=settings.max_grad_norm,
        max_steps=settings.steps,
        per_device_train_batch_size=settings.samples_per_step,
        seed=settings.seed,
        logging_steps=1,
        bf16=False,
        use_cpu=True,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings.base_model, pad_token="</s>")
    trainer = trl.DPOTrainer(
        peft.PeftModel.from_pretrained(model, start, is_trainable=True) if start else model,
        args=arguments,
        train_dataset=rows,
        processing_class=tokenizer,
        peft_config=None if start else lora,
    )
    with recording_gradients() as gradients:
        trainer.train()
    steps = trainer.state.log_history[: settings.steps]
    return {ours: [step[theirs] for step in steps] for ours, theirs in TRL_NAMES.items()}, gradients[
        settings.lr
    ]


def assert_equals_trl(job, gradients, trl_figures, trl_gradients):
    assert job.exit_code == 0, job.log
    for name in ("loss", "reward_margin"):
        assert job.series(name) == pytest.approx(trl_figures[name], rel=1e-4, abs=2e-5)
    # At the first step every margin is 0, give or take rounding.
    assert job.series("reward_accuracy")[1:] == pytest.approx(trl_figures["reward_accuracy"][1:])
    assert trl_figures["reward_margin"][-1] > 0.05
    for ours, theirs in zip(gradients[job.config.settings.lr], trl_gradients, strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "as_chats"), [("llama", True), ("gemma2", False)])
def test_losses_and_gradients_equal_trls_alone_and_in_a_shared_run(
    dpo, job, tiny, tmp_path, architecture, as_chats
):
    model, pairs = tiny(architecture), str(write_preferences(tmp_path / "six.jsonl", 6, as_chats))
    usual = {"base_model": model, "dataset": pairs, **WHOLE_BATCHES}
    owns = [{"lr": 3e-3}, {"lr": 2e-3, "beta": 0.5, "batch_size": 2, "gradient_accumulation": 3, "seed": 1}]
    shared, sft = [dpo(**usual | own) for own in owns], job(base_model=model, lr=1e-3)
    with recording_gradients() as together:
        train(shared[0], sft, shared[1])
    assert distance(sft.weights, stock_peft(sft)[0]) < TOLERANCE
    for one, own in zip(shared, owns, strict=True):
        expected = run_trl(one)
        assert_equals_trl(one, together, *expected)
        with recording_gradients() as apart:
            alone = train(dpo(**usual | own))
        assert_equals_trl(alone, apart, *expected)


@pytest.mark.slow
def test_going_on_from_an_adapter_takes_that_adapter_as_the_reference_as_trl_does(dpo, job, tmp_path):
    start = {"start_from": train(job(steps=10)).config.out}
    usual = {"dataset": str(write_preferences(tmp_path / "six.jsonl", 6)), **WHOLE_BATCHES}
    fresh, continued = dpo(**usual, lr=1e-3), dpo(**usual, config=start)
    with recording_gradients() as gradients:
        train(fresh, continued)
    assert_equals_trl(continued, gradients, *run_trl(continued))
    assert "reference is the adapter that it goes on from" in continued.log


def test_the_margin_rises_and_is_reported_for_training_and_held_out_pairs(dpo):
    done = train(dpo(steps=20, validation=4))
    summary = done.summary
    assert summary["first_loss"] == pytest.approx(math.log(2), abs=0.1)
    assert summary["first_reward_margin"] + 1 < summary["last_reward_margin"]
    assert summary["val_reward_margin"] == done.series("val_reward_margin")[-1] > 1
    assert summary["val_reward_accuracy"] == done.series("val_reward_accuracy")[-1] == 1
    assert "held-out pairs" in (done.config.out / "README.md").read_text()


def test_a_sweep_measures_each_pair_under_the_reference_once(dpo):
    sweep = [dpo(steps=None, epochs=2, validation=0, seed=seed, beta=0.1 + seed) for seed in range(3)]
    without_gradients = []
    train(*sweep, watch=lambda shape: without_gradients.append(shape[0] * (not torch.is_grad_enabled())))
    assert [one.summary["samples"] for one in sweep] == [48] * 3
    assert sum(without_gradients) == 2 * 24


def test_the_reference_cache_drops_the_pairs_used_longest_ago(dpo):
    config, measured = dpo().config, []
    base = load_base(config.settings, CPU)
    references, objective, data = References(Scorer(base), 2), dpo_of(config, base), Data.of(config, base)
    rows = [Row(objective.reference, data.sample(number), 1, dpo=objective) for number in range(3)]
    base.model.get_input_embeddings().register_forward_pre_hook(lambda _, x: measured.append(len(x[0]) // 2))
    first = references.fill_in(rows)
    assert references.fill_in(rows[1:]) == first[1:] and measured == [3]
    assert references.fill_in(rows)[0].reference_log_odds == pytest.approx(
        first[0].reference_log_odds, abs=1e-4
    )
    assert measured == [3, 1]


def test_a_resumed_run_with_dropout_and_gradient_checkpointing_equals_an_uninterrupted_one(dpo):
    own = {"steps": 10, "dropout": 0.2, "validation": 3}
    whole = train(dpo(**own))
    train(dpo(folder="again", stop_at=4, gradient_checkpointing=True, **own))
    resumed = train(dpo(folder="again", gradient_checkpointing=True, **own))
    assert "Resuming" in resumed.log
    assert distance(resumed.weights, whole.weights) < TOLERANCE
    for name in ("first_reward_margin", "last_reward_margin", "val_reward_margin"):
        assert resumed.summary[name] == pytest.approx(whole.summary[name], abs=1e-4)
    assert distance(train(dpo(**own | {"dropout": 0})).weights, whole.weights) > 0.05


def test_a_pass_that_runs_out_of_memory_is_cut_between_pairs(dpo):
    def small_card(shape):
        if shape[0] > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    assert distance(train(dpo(), watch=small_card).weights, train(dpo()).weights) < TOLERANCE


def test_early_stopping_halves_a_dpo_sweep(dpo):
    sweep = [dpo(lr=lr, steps=8, validation=3, config={"early_stopping_group": "s"}) for lr in (1e-5, 3e-3)]
    train(*sweep)
    assert [one.summary["steps"] for one in sweep] == [2, 8]


def test_the_estimate_is_close_to_what_dpo_allocates(dpo, tmp_path):
    rows = [{"prompt": chr(65 + n), "chosen": "yes " * 50, "rejected": "no " * 70} for n in range(8)]
    (tmp_path / "long.json").write_text(json.dumps(rows))
    one = dpo(dataset=str(tmp_path / "long.json"), steps=2, batch_size=4, max_length=128)
    answer = estimate(Question.about(one.config.settings, "cpu", has_bf16=False))
    assert answer.adapter_mb + answer.activations_mb == pytest.approx(allocated_peak_mb(one), rel=0.05)


@given(
    st.lists(st.tuples(st.integers(2, 300), st.integers(1, 2)), min_size=1, max_size=30), st.integers(1, 2000)
)
def test_a_pair_counts_as_two_sequences_towards_the_size_of_a_pass(rows, most):
    lengths, heights = zip(*rows, strict=True)
    planned = microbatches.cut(lengths, most, 64, heights)
    assert sorted(row for part in planned for row in part) == list(range(len(rows)))
    for part in planned:
        assert len(part) == 1 or sum(heights[row] for row in part) * max(lengths[row] for row in part) <= most
