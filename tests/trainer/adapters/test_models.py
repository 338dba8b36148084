"""Which models and layers can be trained, and what is said of those that can't."""

import json

import peft
import pytest

from gpufleet.adapter_spec import AdapterSpec
from tests.support.training import CPU, padded, train
from trainer.adapters.base import load_base, load_outline
from trainer.adapters.data import Data
from trainer.errors import TrainingError

MAMBA = {"state_size": 4}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
QWEN2_MOE = EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
LLAMA4 = {"num_local_experts": 4, "intermediate_size_mlp": 32}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*missing adapter keys")
@pytest.mark.parametrize(
    ("architecture", "shape", "left_out"),
    [
        ("mamba", MAMBA, "out_proj, which PEFT does not support"),
        ("qwen2_moe", QWEN2_MOE, "mlp.experts.gate_up_proj, mlp.experts.down_proj"),
        ("llama4_text", LLAMA4, "feed_forward.router"),
    ],
)
def test_stock_peft_loads_the_default_targets_and_the_log_says_what_has_no_lora(
    job, tiny, architecture, shape, left_out
):
    done = train(job(base_model=tiny(architecture, **shape), steps=2, lr=2e-2, max_length=64))
    assert any(left_out in line for line in done.log.splitlines() if line.startswith("No LoRA goes on"))
    model = peft.AutoPeftModelForCausalLM.from_pretrained(done.config.out)
    assert peft.get_peft_model_state_dict(model).keys() == done.weights.keys()
    batch = padded(Data.of(done.config, load_base(done.config.settings, CPU)).held_out())
    assert model(**batch).loss.item() == pytest.approx(done.summary["val_loss"], rel=1e-5)
    with model.disable_adapter():
        assert model(**batch).loss.item() > done.summary["val_loss"] + 1e-3


def test_a_dense_model_has_lora_on_everything_and_no_note(job):
    settings = job().config.settings
    targets = load_outline(settings).targets(settings)
    assert (len(targets.layers), len(targets.names), list(targets.notes)) == (14, 7, [])


def test_a_target_in_one_block_of_several_is_saved_by_its_full_name(job, tiny):
    settings = job(base_model=tiny(num_hidden_layers=4), target_modules=["2.mlp.up_proj"]).config.settings
    assert load_outline(settings).targets(settings).names == ["model.layers.2.mlp.up_proj"]


def test_a_named_target_that_peft_would_refuse_is_refused_first(job, tiny):
    settings = job(base_model=tiny("mamba", **MAMBA), target_modules=["in_proj", "out_proj"]).config.settings
    with pytest.raises(TrainingError, match="PEFT could not load an adapter on out_proj of this model"):
        load_outline(settings).check(settings)


def test_targets_that_the_model_never_calls_fail_the_job(job, tiny):
    done = train(job(base_model=tiny("mamba", **MAMBA), target_modules=["dt_proj"]))
    assert done.exit_code == 1 and "never calls those layers" in done.log


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "bert"}, "architecture bert, which is not supported: only causal"),
        ({"model_type": "t5"}, "architecture t5, which is not supported: only causal"),
        ({"model_type": "bart"}, "architecture bart, which is not supported: only causal"),
        ({"model_type": "novel"}, "architecture novel, which is not supported by transformers"),
        ({"model_type": "novel", "auto_map": {"AutoConfig": "own.Config"}}, "needs code of its own"),
        ({}, "no config.json that names an architecture"),
    ],
)
def test_an_unsupported_architecture_is_named(tmp_path, config, said):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(TrainingError, match=said):
        load_outline(AdapterSpec(base_model=str(tmp_path), dataset="none"))


def test_a_decoder_whose_attention_goes_both_ways_is_refused(job, tiny):
    settings = job(base_model=tiny("gemma3_text", use_bidirectional_attention=True)).config.settings
    with pytest.raises(TrainingError, match="lets tokens attend to later ones"):
        load_base(settings, CPU)
