"""One adapter: its data, its files and its memory."""

import hashlib
import json
import subprocess
from pathlib import Path

import peft
import pytest

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import Question
from tests.support.lab import GPUFLEET
from tests.support.training import CPU, allocated_peak_mb, padded, train
from trainer.adapters import tokens
from trainer.adapters.adapter_state import learning_rate
from trainer.adapters.base import load_base
from trainer.adapters.data import Data
from trainer.adapters.estimate import estimate


def test_data_with_no_answer_in_reach_is_refused(job):
    assert "raise adapter.max_length" in train(job(max_length=4)).log


def test_an_epoch_draws_each_sample_once_and_none_that_is_held_out(job):
    one, other_seed = (job(batch_size=7, validation=0.2, seed=seed).config for seed in (0, 1))
    base = load_base(one.settings, CPU)
    data = Data(one.settings, one.folder, base)
    epochs = [
        [data.sample(n).stored for step in steps for n in data.numbers(step)]
        for steps in (range(7), range(7, 14))
    ]
    held_out = {sample.stored for sample in data.held_out()}
    assert (len(held_out), len(set(epochs[0])), len(epochs[0])) == (12, 48, 48)
    assert held_out.isdisjoint(epochs[0])
    assert epochs[0] != epochs[1] and sorted(epochs[0]) == sorted(epochs[1])
    assert {sample.stored for sample in Data(other_seed.settings, one.folder, base).held_out()} == held_out


def test_a_data_set_is_tokenised_once(job, monkeypatch):
    train(job())
    monkeypatch.delattr(tokens.Encoder, "encode")
    assert train(job(lr=1e-4, rank=2)).exit_code == 0


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_stock_peft_loads_the_adapter_and_finds_the_same_validation_loss(job, tiny, architecture):
    done = train(job(base_model=tiny(architecture), steps=10))
    settings = done.config.settings
    model = peft.AutoPeftModelForCausalLM.from_pretrained(done.config.out)
    batch = padded(Data(settings, Path(), load_base(settings, CPU)).held_out())
    assert model(**batch).loss.item() == pytest.approx(done.summary["val_loss"], rel=1e-5)
    with model.disable_adapter():
        assert model(**batch).loss.item() > done.summary["val_loss"] + 0.1
    assert done.summary["data_sha256"] == hashlib.sha256(Path(settings.dataset).read_bytes()).hexdigest()
    assert f"base_model: {settings.base_model}" in (done.config.out / "README.md").read_text()


def test_training_goes_on_from_another_adapter_of_the_same_shape(job):
    first = train(job(steps=20))
    start = {"start_from": first.config.out}
    assert train(job(config=start)).series("loss")[0] < first.series("loss")[0] - 0.1
    assert "that adapter has rank 16" in train(job(config=start, rank=2)).log


@pytest.mark.slow
@pytest.mark.parametrize("way", [{"quantize": "4bit"}, {"precision": "bf16"}])
def test_a_base_in_fewer_bits_learns_about_as_well(job, tiny, way):
    model = tiny(hidden_size=64, head_dim=16, intermediate_size=128)
    full, small = (train(job(base_model=model, steps=15, **own)).summary["val_loss"] for own in ({}, way))
    assert small != full and small == pytest.approx(full, rel=0.03)


def test_the_learning_rate_warms_up_and_decays():
    settings = AdapterSpec(base_model="m", dataset="d", lr=1, warmup_steps=2, lr_schedule="linear")
    assert [learning_rate(settings, step, 6) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "own"),
    [
        ("llama", {"batch_size": 4, "max_length": 128}),
        ("gpt2", {"batch_size": 8, "max_length": 64}),
        ("gemma2", {"batch_size": 2, "max_length": 200}),
        ("llama", {"batch_size": 8, "max_length": 128, "gradient_checkpointing": True}),
    ],
)
def test_the_estimate_is_close_to_what_training_allocates(job, tiny, tmp_path, architecture, own):
    (tmp_path / "long.txt").write_text("".join(f"{n} {'word ' * 100}\n" for n in range(20)))
    one = job(base_model=tiny(architecture), dataset=str(tmp_path / "long.txt"), steps=2, **own)
    answer = estimate(Question.about(one.config.settings, "cpu", has_bf16=False))
    weights = load_base(one.config.settings, CPU).model.get_memory_footprint() / 2**20
    assert answer.weights_mb == pytest.approx(weights, rel=0.01)
    assert answer.adapter_mb + answer.activations_mb == pytest.approx(allocated_peak_mb(one), rel=0.05)


@pytest.mark.slow
def test_the_trainer_runs_a_sweep_alone_from_a_job_file(job, tiny, tmp_path):
    job()
    adapter = {"base_model": tiny(), "dataset": "sums.jsonl", "steps": 3}
    (tmp_path / "job.json").write_text(
        json.dumps({"kind": "adapter", "adapter": adapter, "sweep": {"lr": [1e-5, 1e-2]}})
    )
    (tmp_path / "trainer.py").write_text("raise SystemExit('not ours')")
    printed = subprocess.check_output(
        [GPUFLEET, "train", "job.json", "--out", "out"], cwd=tmp_path, text=True
    )
    assert printed.count("Loading") == 1
    assert [line.partition(":")[0] for line in printed.splitlines()[-2:]] == [
        "out/2-lr=0.01",
        "out/1-lr=1e-05",
    ]
    assert (tmp_path / "out" / "2-lr=0.01" / "adapter_model.safetensors").exists()
