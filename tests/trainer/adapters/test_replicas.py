"""An adapter on two ranks, through the data-parallel engine."""

import json
from functools import partial

import pytest
from safetensors.torch import load_file

from tests.support.training import distance, run_replicas, train, write_preferences
from tests.trainer.parallel import jobs
from tests.trainer.parallel.cluster import Cluster
from trainer.adapters.parallel import spec_for
from trainer.parallel.hooks import Hooks
from trainer.parallel.node import run_node


@pytest.mark.slow
def test_streamed_dpo_with_accumulation_and_a_whole_head_equals_one_process_across_a_resume(job, tmp_path):
    pairs = write_preferences(tmp_path / "pairs.jsonl", 6)
    # These prefer the other answer, so that validation only gets worse.
    rows = [json.loads(line) for line in pairs.read_text().splitlines()]
    contrary = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows]
    (tmp_path / "contrary.json").write_text(json.dumps(contrary))
    own = {"method": "dpo", "dataset": str(pairs), "eval_dataset": str(tmp_path / "contrary.json")}
    own |= {"modules_to_save": ["lm_head"], "keep": "best", "steps": 4, "eval_every": 1}
    alone = train(job(**own, batch_size=6))
    config = job(**own, batch_size=1, gradient_accumulation=3, offload="disk", checkpoint_every="0s").config
    options = spec_for(config, {}).model_dump(mode="json", exclude_unset=True)

    with Cluster(tmp_path, config, 1, per_node=2, run=run_replicas, **options) as cluster:
        config.metrics = cluster.home() / "metrics"
        for _attempt in range(2):
            assert cluster.start().exit_codes() == [0], cluster.logs()
            summary = json.loads((config.out / "training.json").read_text())
            assert (summary["steps"], summary["kept_step"]) == (4, 1)
            for name in ("val_loss", "val_reward_margin", "val_reward_accuracy", "last_reward_margin"):
                assert summary[name] == pytest.approx(alone.summary[name], rel=1e-3)
            assert distance(load_file(config.out / "adapter_model.safetensors"), alone.weights) < 1e-3
        assert "Resuming from the checkpoint at step 4" in cluster.log()


@pytest.mark.slow
def test_a_checkpoint_of_other_examples_is_set_aside_if_the_program_asks(tmp_path):
    options = {
        "run": partial(run_node, hooks=Hooks(starts_afresh=True)),
        "steps": 2,
        "checkpoint_every": "0s",
    }
    for samples in (64, 60):
        with Cluster(tmp_path, jobs.classifier, 1, params={"samples": samples}, **options) as cluster:
            cluster.start().succeeds()
    assert "has 60 samples, not 64. Training starts afresh" in cluster.log()
