"""The node's command and a user's own script, started as users start them, beside their own trainer.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch

from tests.trainer.parallel.cluster import train
from trainer.parallel.entry import load_entry

ROOT = Path(__file__).parents[3]
OWN_TRAINER = """
import torch

def build(params):
    inputs = torch.linspace(-1, 1, 64)[:, None]
    return {
        "model": torch.nn.Linear(1, 1),
        "dataset": list(zip(inputs, params["slope"] * inputs)),
        "loss": lambda model, batch: (model(batch[0]) - batch[1]).square().mean(),
        "optimizer": lambda parameters: torch.optim.SGD(parameters, lr=0.3),
    }
"""
OWN_LOOP = """
import sys, threading
from gpufleet.train import Run
import trainer

built = trainer.build({"slope": 3})
model = built["model"]
run = Run(model, built["dataset"], built["optimizer"](model.parameters()), batch_size=4, epochs=10)
for batch in run:
    run.step(built["loss"](model, batch))
assert "group" not in [thread.name for thread in threading.enumerate()]
sys.stdout.write(f"lead {run.is_lead} slope {model.weight.item():.2f}\\n")
"""


def python(folder, *arguments, **env):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)} | env
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=120)


@pytest.mark.slow
@pytest.mark.parametrize("own", ["trainer.py", "trainer/fit.py"])
def test_a_code_folder_with_its_own_trainer_wins_its_imports(tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).write_text(OWN_TRAINER)
    (tmp_path / "model.py").write_text(f"from {own.removesuffix('.py').replace('/', '.')} import build")
    ddp = {"entry": "model.py:build", "params": {"slope": "2"}, "batch_size": 4, "epochs": 10}
    (tmp_path / "job.json").write_text(json.dumps({"kind": "ddp", "ddp": ddp}))
    ran = python(tmp_path, "-P", "-m", "trainer.parallel", "job.json", PET_NPROC_PER_NODE="2")
    assert ran.returncode == 0, ran.stderr
    state = safetensors.torch.load_file(tmp_path / "output" / "model.safetensors")
    assert state["weight"].item() == pytest.approx(2, abs=0.01)


def test_a_bad_job_file_ends_in_one_line(tmp_path):
    (tmp_path / "job.json").write_text('{"ddp": {"entry": "m.py:build", "policy": "async"}}')
    ran = python(tmp_path, "-P", "-m", "trainer.parallel", "job.json")
    assert ran.returncode == 1 and ran.stderr.startswith("TrainingError: ddp.backend: policy async needs")


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "leads"), [("", [True]), ("2", [False, True])])
def test_an_own_loop_runs_alone_and_on_each_card_of_a_node(tmp_path, ranks, leads):
    (tmp_path / "trainer.py").write_text(OWN_TRAINER)
    (tmp_path / "main.py").write_text(OWN_LOOP)
    ran = python(tmp_path, "main.py", PET_NPROC_PER_NODE=ranks)
    assert ran.returncode == 0, ran.stderr
    results = sorted(line for line in ran.stdout.splitlines() if line.startswith("lead"))
    assert results == [f"lead {lead} slope 3.00" for lead in leads]


def language_example(params):
    return load_entry(f"{ROOT}/examples/ddp/code/language.py:build")(params)


@pytest.mark.slow
def test_the_language_example_learns(tmp_path):
    options = {"params": {"width": 16, "depth": 1, "lr": 0.02}, "policy": "cadence", "batch_size": 8}
    cluster, _ = train(tmp_path, language_example, steps=60, **options)
    assert cluster.series("eval_loss")[-1] < 3.5
