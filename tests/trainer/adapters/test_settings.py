"""Warm-up, rsLoRA, whole modules, the step that is kept, and checkpoints that no longer fit."""

import json

import peft
import pytest
import torch
import transformers

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.trainer_config import Question
from tests.support.training import CPU, allocated_peak_mb, distance, padded, stock_peft, train
from trainer.adapters import use
from trainer.adapters.adapter_state import learning_rate
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.data import Data
from trainer.adapters.estimate import estimate
from trainer.errors import TrainingError

TOLERANCE = 2e-4


def held_out_batch(job):
    return padded(Data.of(job.config, load_base(job.config.settings, CPU)).held_out())


def assert_peft_finds_its_validation_loss(job):
    model = peft.AutoPeftModelForCausalLM.from_pretrained(job.config.out)
    assert model(**held_out_batch(job)).loss.item() == pytest.approx(job.summary["val_loss"], rel=1e-5)


@pytest.mark.parametrize(("ratio", "rates"), [(0.3, [1 / 3, 2 / 3, 1, 1]), (1, [1 / 7, 2 / 7, 3 / 7, 4 / 7])])
def test_a_share_of_the_steps_for_warm_up_is_rounded_up(ratio, rates):
    settings = AdapterSpec(base_model="m", dataset="d", lr=1, warmup_ratio=ratio)
    assert [learning_rate(settings, step, 7) for step in range(4)] == pytest.approx(rates)


def test_rslora_equals_pefts_and_going_on_at_another_scale_starts_from_the_same_model(job):
    done = train(job(use_rslora=True, alpha=8))
    assert distance(done.weights, stock_peft(done)[0]) < TOLERANCE
    assert_peft_finds_its_validation_loss(done)
    start = {"start_from": done.config.out}
    same, other = (train(job(config=start, alpha=alpha, steps=1)).series("loss") for alpha in (32, 8))
    assert other == pytest.approx(same) and same[0] < done.series("loss")[0]


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("architecture", "own"),
    [
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "input_layernorm"]}),
        ("gpt2", {"modules_to_save": ["lm_head", "h.1.mlp"], "gradient_checkpointing": True}),
        ("gemma2", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
    ],
    ids=["untied", "tied", "tied and capped"],
)
def test_whole_modules_train_as_in_peft_and_merge_and_leave_neighbours_alone(
    job, tiny, tmp_path, architecture, own
):
    usual = {"base_model": tiny(architecture), "gradient_checkpointing": "gradient_checkpointing" in own}
    shared = [job(**usual), job(**usual | own), job(**usual, rank=2)]
    train(*shared)
    for one in shared:
        weights, losses = stock_peft(one)
        assert one.series("loss") == pytest.approx(losses, rel=1e-5)
        assert distance(one.weights, weights) < TOLERANCE
    whole = shared[1]
    assert_peft_finds_its_validation_loss(whole)
    use.merge(whole.config.out, tmp_path / "merged")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged(**held_out_batch(whole)).loss.item() == pytest.approx(whole.summary["val_loss"], rel=1e-5)


def test_whole_modules_are_kept_in_fp32_and_resume_and_go_on(job):
    own = {"modules_to_save": ["lm_head", "norm"], "precision": "bf16"}
    whole = train(job(**own))
    assert whole.weights["base_model.model.lm_head.weight"].dtype == torch.float32
    train(job(folder="again", stop_at=3, **own))
    assert distance(train(job(folder="again", **own)).weights, whole.weights) == 0

    start = {"start_from": whole.config.out}
    more = train(
        job(config=start, lr=1e-9, steps=1, **own | {"modules_to_save": ["lm_head", "norm", "embed_tokens"]})
    )
    assert more.summary["val_loss"] == pytest.approx(whole.summary["val_loss"], rel=1e-4)
    assert "trained lm_head, norm whole" in train(job(config=start)).log


@pytest.mark.parametrize(
    ("own", "said"),
    [
        ({"modules_to_save": ["head"]}, "head matches no module that has weights.*lm_head"),
        ({"modules_to_save": ["mlp", "up_proj"]}, "up_proj lies inside another"),
        ({"modules_to_save": ["layers"]}, "leaves no layer for LoRA"),
        ({"modules_to_save": ["layers.0.mlp"], "quantize": "4bit"}, "mlp is quantized"),
        ({"modules_to_save": ["mlp"], "target_modules": ["up_proj"]}, "up_proj is trained whole"),
        ({"target_modules": ["lm_head"]}, "name them in modules_to_save"),
    ],
)
def test_a_fault_in_the_modules_shows_before_any_weights_are_read(job, own, said):
    settings = job(**own).config.settings
    with pytest.raises(TrainingError, match=said):
        load_outline(settings).check(settings)


def test_the_estimate_counts_modules_that_are_trained_whole(job, tiny, tmp_path):
    (tmp_path / "long.txt").write_text("".join(f"{n} {'word ' * 100}\n" for n in range(20)))
    own = {"modules_to_save": ["lm_head", "embed_tokens"], "batch_size": 2, "max_length": 32, "steps": 2}
    own["gradient_accumulation"] = 2
    one = job(base_model=tiny(vocab_size=8000, hidden_size=128), dataset=str(tmp_path / "long.txt"), **own)
    answer = estimate(Question.about(one.config.settings, "cpu", has_bf16=False))
    assert answer.adapter_mb + answer.activations_mb == pytest.approx(allocated_peak_mb(one), rel=0.05)


def test_keep_best_saves_the_step_with_the_lowest_validation_loss_across_a_resume(job, tmp_path):
    (tmp_path / "seen.txt").write_text("an aardvark\n" * 3)
    (tmp_path / "unseen.txt").write_text("a raven and a drake\n")
    own = {"dataset": str(tmp_path / "seen.txt"), "eval_dataset": str(tmp_path / "unseen.txt")}
    own |= {"steps": 16, "eval_every": 1, "lr": 3e-2, "modules_to_save": ["lm_head"]}
    train(job(folder="again", stop_at=15, keep="best", **own))
    best = train(job(folder="again", keep="best", **own))
    losses, kept_step = best.series("val_loss"), best.summary["kept_step"]
    assert "Resuming" in best.log and kept_step < 14
    assert best.summary["val_loss"] == min(losses) == losses[kept_step - 1]
    last = train(job(**own | {"steps": kept_step}))
    assert (best.summary["steps"], last.summary["kept_step"]) == (16, kept_step)
    assert distance(best.weights, last.weights) == 0


def test_keep_best_is_refused_when_nothing_is_held_out(job, tmp_path):
    (tmp_path / "few.txt").write_text("one\ntwo\n")
    refused = train(job(dataset=str(tmp_path / "few.txt"), keep="best"))
    assert refused.exit_code == 1 and "Set adapter.validation" in refused.log


def test_a_checkpoint_of_another_number_of_steps_is_replaced(job):
    stopped = train(job(folder="again", stop_at=2))
    (manifest,) = stopped.config.checkpoints.glob("*/manifest.json")
    written = json.loads(manifest.read_text())
    # Release 0.1.0 had the number of steps in the points alone.
    del written["state"]["total_steps"]
    written["state"]["progress"]["points"][0]["total_steps"] = 9
    manifest.write_text(json.dumps(written))
    assert (
        "a run of 9 steps, and this one has 6, so it starts afresh"
        in train(job(folder="again", stop_at=2)).log
    )
    assert "Resuming from the checkpoint of step 2" in train(job(folder="again")).log


def test_a_checkpoint_on_other_layers_is_not_resumed(job):
    base = load_base(train(job(folder="again", stop_at=2)).config.settings, CPU)
    del base.model.model.layers[1]
    base.model.config.num_hidden_layers = 1
    again = train(job(folder="again"), base=base)
    assert "on other layers, so it starts afresh" in again.log and again.exit_code == 0


def test_the_model_card_has_no_paths_of_data_files(job, tmp_path):
    done = train(job(eval_dataset=str(tmp_path / "sums.jsonl"), steps=1))
    assert "sums.jsonl" not in (done.config.out / "README.md").read_text()
