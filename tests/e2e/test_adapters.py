"""Adapter jobs through the whole product, on a tiny model."""

import json
import signal
from pathlib import Path

import psutil
import pytest
import torch
import transformers
from playwright.sync_api import expect
from safetensors.torch import load_file

from tests.support.browser import log_in
from tests.support.tiny import save_tiny_model
from tests.support.training import Job, distance, train, write_sums
from tests.support.waiting import until


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    model, dataset = save_tiny_model(folder / "model"), write_sums(folder / "sums.jsonl")
    return {"base_model": str(model), "dataset": str(dataset), "batch_size": 2, "lr": 3e-3}


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch", "--simulate", "rtx-4090:24564", "--cpus", 1)
    return server


def job_file(folder, adapter, **job):
    (folder / "job.json").write_text(json.dumps({"kind": "adapter", "adapter": adapter, **job}))
    return folder / "job.json"


def trainers(lab):
    mine = (
        p for p in psutil.process_iter(["cmdline"]) if str(lab.folder) in " ".join(p.info["cmdline"] or ())
    )
    return [process for process in mine if "trainer.adapters.serving" in process.info["cmdline"]]


def weights_of(lab, job, folder):
    lab.cli("download", job, "--out", folder)
    return load_file(folder / "adapter_model.safetensors")


def test_a_sweep_from_the_form_is_sized_shared_halved_and_ranked_live(lab, settings, browser, tmp_path):
    page = log_in(browser, lab)
    page.goto("/submit?kind=adapter")
    page.set_input_files("#dataset-file", settings["dataset"])
    expect(page.locator("#upload-status")).to_contain_text("Uploaded")
    for name, value in {
        "base_model": settings["base_model"],
        "steps": "20",
        "sweep": "lr = 1e-5, 1e-4, 1e-3, 3e-3",
    }.items():
        page.fill(f"#id_{name}", value)
    page.check("#id_early_stopping")
    page.click("#send")
    expect(page.locator("#counts")).to_have_text("4 succeeded", timeout=180_000)
    expect(page.locator("#best")).to_contain_text("lr=3e-3")
    expect(page.locator("#leaderboard .state", has_text="Stopped early")).to_have_count(3)
    expect(page.locator("#curves h3")).to_have_count(2)

    board = lab.cli_json("sweeps", "show", 1)["leaderboard"]
    assert [one["progress"]["step"] for one in board] == [20, 10, 5, 5]
    winner = lab.job(board[0]["job_id"])
    assert len(winner["attempts"][0]["shared_with"]) == 3
    assert winner["attempts"][0]["gpus"][0]["vram_mb"] < 1.1 * winner["memory"]["total_mb"] < 2048
    assert b"Stopped early" not in lab.log(winner["id"]) and b"Stopped early" in lab.log(board[1]["job_id"])
    alone = train(Job(tmp_path, **settings | {"batch_size": 4, "steps": 20}))
    assert distance(weights_of(lab, winner["id"], tmp_path / "got"), alone.weights) < 2e-4

    page.goto("/adapters")
    for box in page.locator("input[name=id]").all()[:2]:
        box.check()
    page.click("#compare button")
    expect(page.locator("#comparison")).to_contain_text("lr")
    assert page.problems == []


def test_cancel_divergence_and_a_latecomer_leave_the_others_be_until_the_base_is_killed(
    lab, settings, tmp_path
):
    file = job_file(
        tmp_path, settings | {"steps": 10**6}, sweep={"lr": [1e-3, 2e-3, 1e30]}, resources={"gpus": 1}
    )
    stays, cancelled, diverges = lab.cli_json("submit", file)["job_ids"]
    assert "diverged" in lab.ended(diverges, 180)["detail"]
    lab.cli("cancel", cancelled)
    assert lab.ended(cancelled)["state"] == "cancelled"
    assert lab.get(f"/jobs/{cancelled}/artifacts", checkpoint=True)["items"]
    [process] = trainers(lab)

    late = lab.cli_json(
        "submit", job_file(tmp_path, settings | {"steps": 3}, resources={"gpus": 1}), "--wait"
    )
    assert late["adapter_id"] and stays in late["attempts"][0]["shared_with"]
    assert (trainers(lab), lab.job(stays)["state"]) == ([process], "running")

    process.kill()
    assert "SIGKILL" in lab.ended(stays)["detail"]
    until(lambda: lab.node("birch")["gpus"][0]["vram_reserved_mb"] == 0)


def test_an_adapter_is_continued_merged_and_tried(lab, settings, browser, tmp_path):
    first = lab.cli_json(
        "submit", job_file(tmp_path, settings | {"steps": 20}, resources={"cpus": 1}), "--wait"
    )
    adapter = first["adapter_id"]
    more = lab.cli_json("adapters", "continue", adapter, "steps=5", "--wait")
    before, after = json.loads(lab.cli("adapters", "compare", adapter, more["adapter_id"], "--json").stdout)
    assert after["first_loss"] < before["first_loss"] - 0.2 and after["settings"]["init_from"] == adapter

    lab.cli(
        "download", lab.cli_json("adapters", "merge", adapter, "--wait")["id"], "--out", tmp_path / "merged"
    )
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    ids = tokenizer("<user>1 + 2</s><assistant>", return_tensors="pt").input_ids
    says = tokenizer.decode(
        merged.generate(ids, max_new_tokens=128)[0, ids.shape[1] :], skip_special_tokens=True
    )

    page = log_in(browser, lab)
    page.goto(f"/adapters/{adapter}")
    page.fill("#prompt", "1 + 2")
    page.click("button[value=try]")
    expect(page.locator(".pair .prose").last).to_have_text(says, timeout=180_000)
    expect(page.locator(".pair .prose").first).not_to_have_text(says)


def test_an_adapter_outlives_its_host_and_a_preemption_and_ends_as_if_uninterrupted(
    new_lab, settings, tmp_path
):
    lab, own = new_lab(), settings | {"steps": 400, "checkpoint_every": "0.3s"}
    lab.add_worker("birch", "--cpus", 1)
    file = job_file(tmp_path, own, retries=1, preemptible=True, resources={"cpus": 1})
    job = lab.cli_json("submit", file)["id"]
    until(lambda: lab.get(f"/jobs/{job}/artifacts", checkpoint=True)["items"], timeout_s=180)
    [process] = trainers(lab)
    process.send_signal(signal.SIGSTOP)
    lab.cli("nodes", "revoke", "birch")
    lab.cli("nodes", "declare-dead", "birch")

    lab.add_worker("cedar", "--cpus", 1)
    lab.wait_for(job, lambda job: len(job["attempts"]) == 2)
    lab.printed(job, "Resuming from the checkpoint", attempt=2)
    lab.run("true", priority=90)
    ended = lab.ended(job, 180)
    assert [attempt["reason"] for attempt in ended["attempts"]] == ["node_lost", "preempted", "completed"]
    torch.set_num_threads(1)  # As the job had: sums in another order would drift apart.
    whole = train(Job(tmp_path / "whole", **own))
    assert distance(weights_of(lab, job, tmp_path / "got"), whole.weights) == 0


def test_an_adapter_trains_in_a_built_environment_on_a_named_data_set(lab, settings, tmp_path):
    lab.cli("datasets", "set", "sums", f"birch={Path(settings['dataset']).parent}")
    (tmp_path / "requirements.txt").write_text("--no-index\ntorch\n")
    adapter = settings | {"dataset": "dataset:sums/sums.jsonl", "steps": 4}
    file = job_file(tmp_path, adapter, code=".", environment="requirements.txt")
    job = lab.ended(lab.cli_json("submit", file)["id"], 180)
    assert job["state"] == "succeeded", job["detail"]
    assert "torch" in lab.cli("logs", job["id"], "--setup").stdout
    assert weights_of(lab, job["id"], tmp_path / "out")
