"""Training scripts that know nothing of gpufleet: their metrics, progress and models."""

import json
from pathlib import Path

import pytest

from gpufleet import Client
from tests.support.tiny import save_tiny_model

STOCK = Path(__file__).with_name("stock")


@pytest.fixture(scope="module")
def lab(server):
    for name in ("birch", "cedar"):
        server.add_worker(name)
    return server


def run(lab, command, **job):
    with Client(lab.url, lab.connection.token) as client:
        return results(lab, client.submit({"command": command, "code": str(STOCK), **job}).id)


def results(lab, job_id):
    job, log = lab.ended(job_id, timeout_s=400), lab.log(job_id).decode()
    assert job["state"] == "succeeded", log
    return job, log, lab.get(f"/jobs/{job_id}/metrics", limit=10_000)["items"]


def curve(points, name):
    return {point.get("step"): point[name] for point in points if name in point}


def test_the_trainers_lines_get_their_true_steps_even_when_errors_go_to_another_file(lab, tmp_path):
    tiny_model = save_tiny_model(tmp_path / "model")
    script = tmp_path / "train.sbatch"
    script.write_text(
        f"#SBATCH -e errors\nsrun python with_trainer.py {tiny_model} --report-to tensorboard\n"
    )
    submitted = json.loads(lab.cli("sbatch", "--json", script, cwd=STOCK).stdout)
    job, _, points = results(lab, submitted["id"])
    assert (list(curve(points, "loss")), list(curve(points, "eval_loss"))) == ([5, 10, 15, 20], [12, 24])
    assert curve(points, "loss") == pytest.approx(curve(points, "train/loss"), rel=1e-3)
    assert job["metrics"]["eval_loss"] == curve(points, "eval_loss")[24]
    assert "workdir/out/model.safetensors" in lab.files(job["id"])


def test_lightning_on_two_nodes_reports_the_whole_runs_progress_and_its_metrics_without_tensorboard(lab):
    job, log, points = run(
        lab, "python with_lightning.py - --nodes 2 --report-to csv", resources={"nodes": 2}
    )
    assert "world: 2" in log and job["progress"] == {"step": 12, "total_steps": 12}
    assert (list(curve(points, "loss")), list(curve(points, "val_loss"))) == ([3, 6, 9, 12], [6, 12])
    assert any(path.endswith(".ckpt") for path in lab.files(job["id"]))


def test_accelerate_on_two_nodes_is_one_world_of_two_whatever_its_pythonpath(lab):
    job, log, points = run(lab, "PYTHONPATH=. accelerate launch with_accelerate.py -", resources={"nodes": 2})
    assert "world: 2" in log and list(curve(points, "loss")) == list(range(1, 13))
    assert "workdir/out/model.safetensors" in lab.files(job["id"])
