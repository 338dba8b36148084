"""Adapter training on a real card."""

import gc
import importlib.util
import itertools
import json

import pytest

from gpufleet.trainer_config import Question
from tests.support.tiny import save_tiny_model
from tests.support.training import (
    Job,
    allocated_peak_mb,
    distance,
    stock_peft,
    train,
    write_preferences,
    write_sums,
)
from trainer.adapters.base import choose_device, has_bf16, load_base
from trainer.adapters.estimate import estimate

WIDE = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 16}
LARGER = {
    "llama": WIDE | {"num_key_value_heads": 4, "head_dim": 64, "vocab_size": 32000},
    "gpt2": {"n_embd": 1024, "n_layer": 8, "n_head": 16, "n_positions": 1024, "vocab_size": 32000},
    "gpt_neox": WIDE | {"vocab_size": 32000},
}


@pytest.fixture
def card():
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    yield choose_device()
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "long.txt").write_text("".join(f"{n} {'word ' * 400}\n" for n in range(80)))
    model, dataset = save_tiny_model(tmp_path / "tiny"), write_sums(tmp_path / "sums.jsonl")
    usual = {"base_model": str(model), "dataset": str(dataset), "steps": 6, "batch_size": 3, "lr": 3e-3}
    numbers = itertools.count()
    return lambda folder=None, **own: Job(tmp_path / (folder or f"job{next(numbers)}"), **usual | own)


def test_in_fp32_each_adapter_of_a_fused_run_equals_a_stock_peft_loop(job, card):
    owns = [{"rank": 4}, {"rank": 4, "lr": 1e-2}, {"rank": 16, "max_length": 48, "seed": 1}]
    shared = [job(precision="fp32", **own) for own in owns]
    train(*shared, device=card)
    assert max(distance(one.weights, stock_peft(one, card)[0]) for one in shared) < 1e-3


def test_in_the_cards_own_precision_losses_follow_fp32_and_a_diverging_neighbour_does_no_harm(job, card):
    sound, diverging = job(steps=20), job(steps=20, lr=1e30)
    train(sound, diverging, device=card)
    assert (sound.summary["device"], diverging.exit_code) == ("cuda", 1)
    assert sound.series("loss") == pytest.approx(stock_peft(sound)[1], rel=0.01)


def test_fp16_follows_fp32_and_the_cost_of_a_pass_is_measured(job, card):
    half = job(steps=20, precision="fp16")
    base = load_base(half.config.settings, card)
    assert train(half, base=base).series("loss") == pytest.approx(stock_peft(half)[1], rel=0.01)
    assert base.pass_cost > 256


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
def test_attention_with_grouped_heads_runs_on_neither_cudnn_nor_the_quadratic_kernel(job, card, precision):
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(job(steps=1, precision=precision), device=card)
    kernels = {event.name for event in profile.events() if "aten::_scaled_dot_product" in event.name}
    assert kernels and all("flash" in name or "efficient" in name for name in kernels)


def test_uneven_adapters_with_dropout_equal_the_cpus(job, card):
    owns = [{"batch_size": 2 + n, "rank": 4 << n, "dropout": 0.1 * n, "precision": "fp32"} for n in range(3)]
    shared = [job(**own) for own in owns]
    train(*shared, device=card)
    assert (
        max(map(distance, (one.weights for one in shared), (train(job(**own)).weights for own in owns)))
        < 1e-3
    )


def test_a_run_with_dropout_resumes_as_if_uninterrupted(job, card):
    own = {"steps": 12, "dropout": 0.2, "precision": "fp32"}
    train(job(folder="again", stop_at=5, **own), device=card)
    assert (
        distance(
            train(job(folder="again", **own), device=card).weights, train(job(**own), device=card).weights
        )
        < 1e-4
    )


def test_dpo_beside_sft_equals_the_cpus_in_fp32_and_learns_in_the_cards_own_precision(job, card, tmp_path):
    own = {"method": "dpo", "dataset": str(write_preferences(tmp_path / "pairs.jsonl")), "steps": 20}
    on_cpu = train(job(**own))
    on_card = train(job(**own, precision="fp32"), job(precision="fp32"), device=card)
    assert on_card.series("reward_margin") == pytest.approx(on_cpu.series("reward_margin"), abs=0.01)
    margin = train(job(**own), device=card).summary["last_reward_margin"]
    assert margin == pytest.approx(on_cpu.summary["last_reward_margin"], rel=0.1)


def test_whole_modules_and_rslora_equal_a_stock_peft_loop_and_leave_a_neighbour_alone(job, card):
    own = {"modules_to_save": ["lm_head", "embed_tokens", "norm"], "use_rslora": True}
    shared = [job(precision="fp32", **own), job(precision="fp32")]
    train(*shared, device=card)
    assert max(distance(one.weights, stock_peft(one, card)[0]) for one in shared) < 1e-3


def test_the_best_step_is_kept_across_a_resume(job, card):
    own = {"keep": "best", "steps": 12, "eval_every": 1, "lr": 0.1, "modules_to_save": ["lm_head"]}
    train(job(folder="again", stop_at=11, **own), device=card)
    done = train(job(folder="again", **own), device=card)
    losses = done.series("val_loss")
    assert done.summary["val_loss"] == min(losses) == losses[done.summary["kept_step"] - 1]


@pytest.mark.parametrize(
    "own", [{"method": "dpo"}, {"modules_to_save": ["lm_head", "embed_tokens"], "gradient_accumulation": 2}]
)
def test_the_estimate_holds_for_dpo_and_for_whole_modules(job, card, tmp_path, own):
    rows = [{"prompt": chr(65 + n), "chosen": "yes " * 200, "rejected": "no " * 200} for n in range(20)]
    (tmp_path / "long.json").write_text(json.dumps(rows))
    model = str(save_tiny_model(tmp_path / "larger", **LARGER["llama"]))
    one = job(base_model=model, dataset="../long.json" if "method" in own else "../long.txt", steps=2, **own)
    answer = estimate(Question.about(one.config.settings, "cuda", has_bf16(card)))
    base = load_base(one.config.settings, card)
    assert answer.adapter_mb + answer.activations_mb == pytest.approx(allocated_peak_mb(one, base), rel=0.1)


@pytest.mark.parametrize("architecture", LARGER)
def test_the_estimate_is_within_5_percent_of_the_allocators_peak(job, card, tmp_path, architecture):
    model = str(save_tiny_model(tmp_path / "larger", architecture, **LARGER[architecture]))
    for batch_size, max_length in [(1, 256), (4, 512), (16, 512)]:
        one = job(
            base_model=model, dataset="../long.txt", steps=2, batch_size=batch_size, max_length=max_length
        )
        answer = estimate(Question.about(one.config.settings, "cuda", has_bf16(card)))
        base = load_base(one.config.settings, card)
        real_mb = base.model.get_memory_footprint() / 2**20 + allocated_peak_mb(one, base)
        assert answer.weights_mb + answer.adapter_mb + answer.activations_mb == pytest.approx(
            real_mb, rel=0.05
        )


def test_a_share_too_small_for_the_batch_is_kept_to_by_cutting_the_batch(job, card, tmp_path):
    import torch

    model = str(save_tiny_model(tmp_path / "larger", **LARGER["llama"]))
    own = {"base_model": model, "dataset": "../long.txt", "steps": 2, "batch_size": 32, "lr": 1e-4}
    roomy = train(job(**own), device=card)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    tight = train(job(**own), device=card, limit_mb=3072)
    assert tight.series("loss") == pytest.approx(roomy.series("loss"), rel=0.01)
    assert tight.summary["peak_memory_mb"] <= 3072 < roomy.summary["peak_memory_mb"]


@pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs a GPU with bitsandbytes")
def test_a_4bit_base_learns_and_takes_what_was_estimated(job, card, tmp_path):
    import torch

    one = job(
        base_model=str(save_tiny_model(tmp_path / "larger", **LARGER["llama"])), quantize="4bit", lr=1e-3
    )
    before = torch.cuda.memory_allocated()
    base = load_base(one.config.settings, card)
    answer = estimate(Question.about(one.config.settings, "cuda", has_bf16(card)))
    assert answer.weights_mb == pytest.approx((torch.cuda.memory_allocated() - before) / 2**20, rel=0.05)
    losses = train(one, base=base).series("loss")
    assert losses[-1] < losses[0] - 1
