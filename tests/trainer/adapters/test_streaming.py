"""A base that is streamed from its files trains as one in memory does, within the room that it is given."""

import json
import os
import random
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from gpufleet.trainer_config import RUNTIME_MB
from tests.support.training import CPU, distance, train, write_preferences
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.offload import stored
from trainer.adapters.offload.choosing import load_to_fit
from trainer.adapters.offload.tiers import Tiers, Weight
from trainer.adapters.offload.weight_files import WeightFile
from trainer.adapters.offload.window import Window
from trainer.errors import TrainingError
from trainer.selftest.models import write_texts

EXPERTS = {"num_experts": 32, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHORT = {"steps": 3, "max_length": 64, "validation": 2}


def loaded(one, ram_mb=None):
    return load_to_fit(one.config.settings, load_outline(one.config.settings), CPU, None, ram_mb)


@pytest.mark.parametrize("model", [("llama", {}), ("qwen3_moe", EXPERTS)], ids=["dense", "experts"])
def test_shared_stopped_and_resumed_it_equals_runs_in_memory(job, tiny, tmp_path, model):
    usual = {"base_model": tiny(model[0], **model[1]), **SHORT}
    pairs = str(write_preferences(tmp_path / "pairs.jsonl"))
    owns = [
        {"dropout": 0.1},
        {"method": "dpo", "dataset": pairs, "rank": 4},
        {"modules_to_save": ["lm_head"]},
    ]
    train(*(job(f"own{n}", stop_at=1 + n % 2, offload="disk", **usual, **own) for n, own in enumerate(owns)))
    streamed = [job(f"own{n}", offload="disk", **usual, **own) for n, own in enumerate(owns[:2])]
    train(*streamed)
    # The last goes on in memory, as on a larger card.
    streamed.append(train(job("own2", **usual, **owns[2])))
    for one, own in zip(streamed, owns, strict=True):
        assert "Resuming" in one.log and distance(one.weights, train(job(**usual, **own)).weights) < 1e-3
    assert streamed[0].summary["layout"] == "streamed" and "peak_memory_mb" not in streamed[0].summary


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [("gpt2", {}), ("gpt_neox", {}), ("gemma2", {}), ("mixtral", {"num_local_experts": 4})],
    ids=["transposed", "renamed", "tied and capped", "joined experts"],
)
def test_files_in_parts_and_in_another_precision_give_the_same_model(
    job, tiny, tmp_path, monkeypatch, architecture, shape
):
    monkeypatch.setattr(stored, "CHUNK_BYTES", 1000)
    folder = shutil.copytree(
        tiny(architecture, **shape), tmp_path / "parts", ignore=lambda *_: ["model.safetensors"]
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny(architecture, **shape), dtype=torch.bfloat16
    )
    model.save_pretrained(folder, max_shard_size="20KB")
    one, tokens = job(base_model=str(folder), offload="disk"), torch.arange(20)[None]
    assert torch.equal(
        loaded(one).model(tokens).logits, load_base(one.config.settings, CPU).model(tokens).logits
    )


def read_in_a_step(*jobs):
    base, read = loaded(jobs[0]), []
    jobs[0].report = lambda *_: read.append(base.window.tiers.bytes_from_files)
    train(*jobs, base=base)
    return read[-1] - read[-2], base.window.total_bytes


def test_eight_adapters_read_no_more_in_a_step_than_one(job, tiny, tmp_path):
    (tmp_path / "alike.txt").write_text("".join(f"{'ab' * n}\n" for n in range(3, 30)))
    own = {"offload": "disk", "steps": 3, "validation": 0, "dataset": str(tmp_path / "alike.txt")}
    own["base_model"] = tiny(num_hidden_layers=4)
    one, total = read_in_a_step(job(**own))
    assert total / 2 < read_in_a_step(*(job(seed=n, **own) for n in range(8)))[0] <= one < 2 * total


def test_only_the_experts_that_tokens_are_routed_to_are_read(job, tiny, tmp_path):
    data = str(write_texts(tmp_path / "short.txt", 9, 2, 2))
    own = {"offload": "disk", "steps": 3, "validation": 0, "batch_size": 1}
    read, total = read_in_a_step(job(base_model=tiny("qwen3_moe", **EXPERTS), dataset=data, **own))
    assert read < total / 2


def test_auto_streams_only_what_does_not_fit_and_recomputes_only_if_it_must(job, tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(RUNTIME_MB, "cpu", 1)
    monkeypatch.setattr("trainer.adapters.offload.choosing.give_back_freed_memory", list)
    model = tiny(hidden_size=256, intermediate_size=1024, num_hidden_layers=4)
    data = str(write_texts(tmp_path / "long.txt", 9, 64, 64))
    own = {"base_model": model, "dataset": data, "steps": 2, "max_length": 64, "validation": 0, "rank": 2}
    roomy, tight = job(**own), job(**own)
    short, outline = job(**own | {"max_length": 2048}).config.settings, load_outline(roomy.config.settings)
    assert load_to_fit(short, outline, CPU, None, 40, longest=64).window is None
    assert loaded(roomy, 60).window is None and loaded(job(offload="none", **own), 14).window is None
    train(tight, base=(base := loaded(tight, 14)))
    assert "streamed from the model's files" in tight.log and "recomputes its activations" in tight.log
    assert tight.summary["planned_peak_mb"] <= 14 and base.window.total_bytes > 12 * 2**20
    assert distance(tight.weights, train(roomy).weights) < 1e-3
    kept = job(offload="ram", **own)
    assert read_in_a_step(kept)[0] < 0.01 * base.window.total_bytes and "recomputes" not in kept.log


def test_a_row_that_runs_out_of_memory_is_tried_again_with_fewer_weights_held(job, monkeypatch):
    monkeypatch.setitem(RUNTIME_MB, "cpu", 0)
    one = job(offload="ram", batch_size=1, rank=1, **SHORT)
    base = loaded(one, 1)

    def full_card(_):
        if base.window._capacity > 0.6 * base.window.total_bytes:
            raise torch.OutOfMemoryError

    assert train(one, base=base, watch=full_card).exit_code == 0, one.log


def cut_short(folder):
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 1)


def with_config(**changes):
    def change(folder):
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | changes))

    return change


@pytest.mark.parametrize("offload", ["disk", "none"])
@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (cut_short, "cut short or damaged"),
        (with_config(num_hidden_layers=3), "model.layers.2.input_layernorm.weight is missing"),
        (with_config(num_hidden_layers=1), "is of a block that the config lacks"),
        (with_config(intermediate_size=48), r"has the shape \[32, 64\] and should have \[32, 48\]"),
    ],
)
def test_a_truncated_or_mismatched_file_is_refused_before_training(job, tiny, tmp_path, offload, spoil, said):
    spoil(folder := shutil.copytree(tiny(), tmp_path / "spoilt"))
    with pytest.raises(TrainingError, match=said):
        loaded(job(base_model=str(folder), offload=offload))


def test_a_file_that_is_changed_while_it_is_streamed_fails_the_job(job, tiny, tmp_path):
    one = job(base_model=str(folder := shutil.copytree(tiny(), tmp_path / "own")), offload="disk", **SHORT)
    base = loaded(one)
    cut_short(folder)
    assert train(one, base=base).exit_code == 1 and "was changed while" in one.log


def test_a_model_with_no_safetensors_is_told_how_to_get_them(job, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "old")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(TrainingError, match="Save it with save_pretrained"):
        loaded(job(base_model=str(folder), offload="disk"))


@pytest.fixture
def matrices(tmp_path):
    save_file({f"{n:02}": torch.full((4, 16), float(n)) for n in range(12)}, tmp_path / "weights")
    file = WeightFile(tmp_path / "weights")
    weights = [Weight(name, stored.Stored.whole(file, one)) for name, one in sorted(file.tensors().items())]
    return SimpleNamespace(files=[file], weights=weights, each=256)


def there_and_back(window, weights, after_each=lambda _: None):
    with window.one_pass(train=True):
        for weight in [*weights, *reversed(weights)]:
            assert window.get(weight, None).unique().tolist() == [int(weight.name)]
            after_each(weight)


def test_the_next_weight_is_on_its_way_in_both_directions_and_only_what_does_not_fit_is_read_again(matrices):
    tiers, held = Tiers(matrices.files, 0, False, True), []
    window = Window(matrices.weights, tiers, CPU, 5 * matrices.each, 2 * matrices.each)
    there_and_back(window, matrices.weights, lambda _: held.append(set(window._held)))
    order = [*matrices.weights, *reversed(matrices.weights)]
    assert all(
        upcoming in there and len(there) <= 5 for upcoming, there in zip(order[1:], held, strict=False)
    )
    before = tiers.bytes_from_files
    there_and_back(window, matrices.weights)
    assert tiers.bytes_from_files - before == 2 * (12 - 5) * matrices.each


def test_spare_room_keeps_weights_from_all_over_the_model(matrices):
    window, held = Window(matrices.weights, Tiers(matrices.files, 0, False, True), CPU, 0, matrices.each), []
    window.resize(7 * matrices.each)
    for _ in range(2):
        held.clear()
        there_and_back(window, matrices.weights, lambda _: held.append(set(window._held)))
    assert sorted(int(one.name) for one in set.intersection(*held)) == [2, 5, 8, 11]


def test_ram_takes_over_from_the_files_as_far_as_it_goes(matrices):
    for ram_bytes, from_files in [(10**6, 0), (4 * 512, 12)]:
        tiers = Tiers(matrices.files, ram_bytes, False, True)
        window = Window(matrices.weights, tiers, CPU, 2 * matrices.each, matrices.each)
        for _ in range(4):
            before = tiers.bytes_from_files
            there_and_back(window, matrices.weights)
        assert tiers.bytes_from_files - before == from_files * matrices.each


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_use_gets_the_right_weights_within_the_room(matrices, seed):
    chance = random.Random(seed)
    window = Window(matrices.weights, Tiers(matrices.files, 1000, False, False), CPU, 0, 3 * matrices.each)
    for _ in range(10):
        window.resize((room := chance.randint(1, 12)) * matrices.each)
        order = chance.choices(matrices.weights, k=chance.randrange(20))
        there_and_back(
            window, order, lambda _, room=room: len(window._held) <= room or pytest.fail("too many")
        )
