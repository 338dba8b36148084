"""Data-parallel jobs, submitted through REST to real workers."""

import io
import signal
import tarfile
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.browser import log_in
from tests.support.tiny import save_tiny_model
from tests.support.training import write_sums
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples" / "ddp" / "code"
PACED = """
import time, torch

def build(params):
    x = torch.randn(600, 8)

    def loss(model, batch):
        time.sleep(0.02)
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    return {
        "model": torch.nn.Linear(8, 1),
        "dataset": torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True)),
        "loss": loss,
        "optimizer": lambda parameters: torch.optim.SGD(parameters, 0.01),
    }
"""


@pytest.fixture(scope="module")
def lab(server):
    for name in ("ash", "birch"):
        server.add_worker(name, "--simulate", "a100:81920,a100:81920")
    return server


def submit(lab, folder, **job):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, ".")
    code = lab.http.post("/uploads", content=archive.getvalue()).json()["ref"]
    return lab.submit(None, kind="ddp", code=code, **job)


@pytest.mark.parametrize(
    ("policy", "backend"),
    [
        ("sync", "collective"),
        ("sync", "server"),
        ("cadence", "collective"),
        ("cadence", "server"),
        ("async", "server"),
    ],
)
def test_each_policy_and_backend_trains_the_example_on_two_workers(lab, policy, backend):
    ddp = {
        "entry": "digits.py:build",
        "params": {"lr": 3e-3},
        "policy": policy,
        "backend": backend,
        "epochs": 1,
    }
    job = lab.ended(submit(lab, EXAMPLES, resources={"nodes": 2}, ddp=ddp), 300)
    assert job["state"] == "succeeded", lab.log(job["id"])
    assert job["metrics"]["eval_accuracy"] > 0.7
    assert [rank["node"] for rank in job["attempts"][0]["parallel"]["ranks"]] == job["attempts"][0]["nodes"]
    assert [file["path"] for file in lab.get(f"/jobs/{job['id']}/artifacts")["items"]] == [
        "model.safetensors"
    ]


def test_an_adapter_on_two_cards_trains_through_the_engine_and_is_registered(lab, tmp_path):
    model, dataset = save_tiny_model(tmp_path / "model"), write_sums(tmp_path / "sums.jsonl")
    adapter = {
        "base_model": str(model),
        "dataset": str(dataset),
        "steps": 12,
        "lr": 3e-3,
        "gradient_checkpointing": True,
    }
    job = lab.ended(lab.submit(None, kind="adapter", adapter=adapter, resources={"gpus": 2}), 300)
    assert job["state"] == "succeeded", lab.log(job["id"])
    registered = lab.get(f"/adapters/{job['adapter_id']}")
    assert registered["steps"] == 12 and registered["val_loss"] < registered["first_loss"] - 0.3
    assert len(job["attempts"][0]["parallel"]["ranks"]) == 2


def signal_part(lab, node, number):
    home = str(lab.folder / node / "launches")
    for process in psutil.process_iter(["cmdline"]):
        if "trainer.parallel" in (process.info["cmdline"] or ()) and home in process.info["cmdline"][-1]:
            process.send_signal(number)


def ranks_of(job):
    parallel = job["attempts"] and job["attempts"][-1]["parallel"]
    return [(rank["node"], rank["alive"]) for rank in parallel["ranks"]] if parallel else []


def test_an_elastic_job_outlives_a_frozen_host_is_given_another_and_resumes_without_its_coordinator(
    new_lab, browser, tmp_path
):
    lab = new_lab()
    for name in ("ash", "birch"):
        lab.add_worker(name)
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "paced.py").write_text(PACED)
    ddp = {
        "entry": "paced.py:build",
        "steps": 10**6,
        "min_nodes": 1,
        "liveness": "5s",
        "checkpoint_every": "1s",
    }
    job = submit(lab, tmp_path / "code", resources={"nodes": 2}, ddp=ddp, retries=1, grace=5)
    lab.wait_for(job, lambda job: ranks_of(job) == [("ash", True), ("birch", True)], 180)

    lab.workers["birch"].popen.send_signal(signal.SIGSTOP)
    signal_part(lab, "birch", signal.SIGSTOP)
    lab.add_worker("cedar")
    lab.wait_for(job, lambda job: ranks_of(job) == [("ash", True), ("birch", False), ("cedar", True)], 180)
    page = log_in(browser, lab)
    page.goto(f"/jobs/{job}")
    expect(page.locator("#rank-1")).to_contain_text("Lost")
    expect(page.locator("#rank-2 .strip span").first).to_be_attached()

    lab.workers["birch"].popen.send_signal(signal.SIGCONT)
    until(lambda: not any((lab.folder / "birch" / "launches").iterdir()))
    assert len(lab.job(job)["attempts"]) == 1
    signal_part(lab, "ash", signal.SIGKILL)
    lab.wait_for(job, lambda job: len(job["attempts"]) == 2)
    assert int(lab.printed(job, r"Resuming from the checkpoint at step (\d+)", attempt=2)[1]) > 0
    lab.cli("cancel", job)
    assert lab.ended(job)["state"] == "cancelled"


def test_a_rank_that_crashes_keeps_its_log_when_its_node_rejoins(lab, browser, tmp_path):
    crash = f"""if os.environ["NODE_RANK"] == "1" and os.path.exists("{tmp_path / "crash"}"):
            raise ValueError("a bad batch")
        time.sleep"""
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "paced.py").write_text("import os" + PACED.replace("time.sleep", crash))
    ddp = {"entry": "paced.py:build", "steps": 10**6, "min_nodes": 1}
    job = submit(lab, tmp_path / "code", resources={"nodes": 2}, ddp=ddp, grace=2)
    lab.wait_for(job, lambda job: len(ranks_of(job)) == 2, 180)
    (tmp_path / "crash").touch()
    [_, node, again] = lab.wait_for(job, lambda job: len(job["attempts"][0]["nodes"]) == 3)["attempts"][0][
        "nodes"
    ]
    assert node == again and "ValueError: a bad batch" in lab.events(job)
    assert f"--rank 1: {node}" in lab.cli("status", job).stdout
    assert ["a bad batch" in lab.cli("logs", job, "--rank", rank).stdout for rank in (1, 2)] == [True, False]
    page = log_in(browser, lab)
    page.goto(f"/jobs/{job}")
    page.select_option("#part", label=f"Attempt 1 on {node}")
    expect(page.locator("#log")).to_contain_text("a bad batch")
    lab.cli("cancel", job)
