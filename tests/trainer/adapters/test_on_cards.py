"""What makes training quick and lean on a card, as far as the CPU and fake tensors can show it."""

import json
import shutil
import time

import pytest
import torch
import transformers
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gpufleet.trainer_config import Question
from tests.support.training import CPU, allocated_peak_mb, distance, stock_peft, train, write_preferences
from trainer.adapters import attention, pass_cost
from trainer.adapters.base import load_base
from trainer.adapters.dropout import Dropout
from trainer.adapters.estimate import estimate
from trainer.adapters.lora import Lora
from trainer.adapters.objectives import Row
from trainer.adapters.samples import Sample
from trainer.adapters.scoring import Scorer
from trainer.selftest.models import write_texts


class Counting(TorchDispatchMode):
    kernels = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.kernels += not func.is_view
        return func(*args, **(kwargs or {}))


def kernels_in_a_block(job, tiny, adapters, rows=lambda _: 2, own=lambda _: {}):
    """What one more block of the model adds to a pass. A real model has dozens."""
    counts = []
    for depth in (2, 3):
        settings = job(base_model=tiny(num_hidden_layers=depth)).config.settings
        base = load_base(settings, CPU)
        base.pass_cost, scorer = 10**6, Scorer(base)
        loras = [Lora(base, settings.model_copy(update=own(n))) for n in range(adapters)]
        sample = Sample.of(range(9), [True] * 9)
        with Counting() as counting:
            scorer.score([Row(one, sample, 1) for n, one in enumerate(loras) for _ in range(rows(n))], True)
        counts.append(counting.kernels)
    return counts[1] - counts[0]


@pytest.mark.parametrize(
    "way",
    [
        {"rows": lambda n: 1 + n % 5},
        {"own": lambda n: {"dropout": 0.05 * (n % 3)}},
        {"own": lambda n: {"rank": 4 << n % 3, "target_modules": ["q_proj"] * (n % 2)}},
    ],
    ids=["uneven rows", "dropout", "other ranks and layers"],
)
def test_a_layers_operations_do_not_grow_with_the_adapters(job, tiny, way):
    assert kernels_in_a_block(job, tiny, 32, **way) == kernels_in_a_block(job, tiny, 2, **way)


def test_adapters_unlike_in_every_way_end_up_as_they_would_alone_dropout_included(job):
    owns = [
        {"batch_size": 1, "rank": 2, "dropout": 0.3},
        {"batch_size": 5, "rank": 8, "dropout": 0.1, "target_modules": ["v_proj", "down_proj"]},
        {"batch_size": 3, "rank": 5, "target_modules": ["o_proj"], "seed": 1},
        {"batch_size": 2, "rank": 64},
    ]
    shared = [job(**own) for own in owns]
    train(*shared)
    alone = [train(job(**own)).weights for own in owns[:2]] + [stock_peft(one)[0] for one in shared[2:]]
    assert max(map(distance, (one.weights for one in shared), alone)) < 1e-3


def test_an_adapter_on_layers_that_are_never_called_fails_also_beside_another(job, tiny):
    model = tiny("mamba", state_size=4)
    idle, sound = (job(base_model=model, steps=1, target_modules=[name]) for name in ("dt_proj", "in_proj"))
    train(idle, sound)
    assert (idle.exit_code, sound.exit_code) == (1, 0) and "never calls those layers" in idle.log


def test_dropout_drops_its_share_anew_for_each_token_layer_and_seed(job):
    dropout = Dropout(load_base(job().config.settings, CPU))
    dropout.draw([1, 2], 500)
    first, second = (dropout.noise(layer, 1000, None) < Dropout.threshold(0.25) for layer in (0, 1))
    assert first.float().mean() == pytest.approx(0.25, abs=0.01)
    for one, other in [(first, second), (first[:500], first[500:]), (first[1:], first[:-1])]:
        assert (one & other).float().mean() == pytest.approx(0.25**2, abs=0.01)


def test_the_cost_of_a_pass_is_its_fixed_time_in_tokens_even_on_a_nearly_full_card(job, monkeypatch):
    settings = job().config.settings
    base, now_s = load_base(settings, CPU), [0.0]

    def pretend_card(_, given):
        if given[0].numel() > 1500:
            raise torch.OutOfMemoryError
        now_s[0] += 0.06 if torch.is_grad_enabled() else 20e-6 * given[0].numel()

    scorer, lora = Scorer(base), Lora(base, settings)
    base.model.get_input_embeddings().register_forward_pre_hook(pretend_card)
    monkeypatch.setattr(time, "perf_counter", lambda: now_s[0])
    assert pass_cost.measure(base, scorer, lora) == pytest.approx(0.06 / 40e-6, rel=0.01)
    assert lora.b.grad is None


class Attending(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = set()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.calls.add((args[0].shape[1] // args[1].shape[1], kwargs.get("enable_gqa", False)))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("precision", "shape", "grouped"),
    [("fp32", {}, False), ("fp16", {"sliding_window": 4}, False), ("bf16", {}, True)],
)
def test_on_a_card_attention_avoids_cudnn_and_groups_heads_only_for_the_flash_kernel(
    job, tiny, precision, shape, grouped
):
    settings = job(base_model=tiny("mistral", **shape), precision=precision).config.settings
    model, tokens = load_base(settings, CPU).model, torch.arange(12)[None]
    before = model(tokens).logits
    torch.backends.cuda.enable_cudnn_sdp(True)
    attention.choose_kernels(model, "cuda")
    with Attending() as attending:
        torch.testing.assert_close(model(tokens).logits, before)
    assert attending.calls == {(2, True) if grouped else (1, False)}
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_the_estimate_for_a_card_traces_the_attention_that_runs_there(job, tiny, tmp_path):
    model = tiny(num_attention_heads=16, num_key_value_heads=2)
    one = job(base_model=model, dataset=str(write_texts(tmp_path / "long.txt", 8, 40, 40)), max_length=40)
    base = load_base(one.config.settings, CPU)
    attention.choose_kernels(base.model, "cuda")
    card, cpu = (estimate(Question.about(one.config.settings, device, False)) for device in ("cuda", "cpu"))
    assert card.adapter_mb + card.activations_mb == pytest.approx(allocated_peak_mb(one, base), rel=0.05)
    assert card.activations_mb > 1.1 * cpu.activations_mb


@pytest.mark.parametrize("method", ["sft", "dpo"])
def test_fp16_follows_fp32_and_redoes_a_step_that_overflows(job, tmp_path, monkeypatch, method):
    own = {"method": method, "steps": 4, "max_length": 64}
    own |= {"dataset": str(write_preferences(tmp_path / "pairs.jsonl"))} if method == "dpo" else {}
    exact = train(job(**own))
    monkeypatch.setattr("trainer.adapters.loss_scale._FIRST", 2.0**24)
    train(job(folder="half", precision="fp16", stop_at=2, **own))
    [manifest] = (tmp_path / "half").glob("checkpoints/*/manifest.json")
    assert 2**8 < json.loads(manifest.read_text())["state"]["loss_scale"]["factor"] < 2**24
    half = train(job(folder="half", precision="fp16", **own))
    assert half.series("loss") == pytest.approx(exact.series("loss"), rel=0.002)
    assert 0 < distance(half.weights, exact.weights) < 0.1


@pytest.mark.parametrize(
    "saved",
    [
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
        {"load_in_4bit": True, "llm_int8_skip_modules": ["lm_head", "model.layers.1.mlp"]},
    ],
)
def test_a_base_saved_in_4_bits_is_sized_as_it_is_and_learns(job, tiny, tmp_path, saved):
    whole, folder = tiny(hidden_size=256, intermediate_size=1024, head_dim=64), tmp_path / "4bit"
    shutil.copytree(whole, folder)
    transformers.AutoModelForCausalLM.from_pretrained(
        whole, quantization_config=transformers.BitsAndBytesConfig(**saved), device_map="cpu"
    ).save_pretrained(folder)
    one = job(base_model=str(folder), steps=2, max_length=48, validation=0, lr=1e-3)
    answer = estimate(Question.about(one.config.settings, "cpu", False))
    on_disk_mb = (folder / "model.safetensors").stat().st_size / 2**20
    assert [answer.weights_mb, answer.download_mb] == pytest.approx([on_disk_mb] * 2, rel=0.03)
    first, second = train(one).series("loss")
    assert second < first


def test_a_mixture_of_experts_is_estimated_in_fp32(job, tiny, tmp_path):
    model = tiny("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    one = job(base_model=model, dataset=str(write_texts(tmp_path / "long.txt", 8, 64, 64)), max_length=64)
    answer = estimate(Question.about(one.config.settings, "cpu", False))
    assert answer.adapter_mb + answer.activations_mb == pytest.approx(allocated_peak_mb(one), rel=0.05)
