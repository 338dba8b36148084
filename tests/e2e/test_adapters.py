"""Adapter jobs through the whole product, on a tiny model."""

import json
import re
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
from tests.support.training import Job, distance, train, write_preferences, write_sums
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
    columns = page.locator("#comparison thead th").all_inner_texts()
    expect(page.locator("#curves .panel").first.locator(".u-label")).to_have_count(3)
    assert sorted(page.locator("#curves .panel").first.locator(".u-label").all_inner_texts()[1:]) == columns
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


OWN_TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def test_a_fine_tune_on_several_files_with_its_own_template_shows_what_it_learns(
    lab, settings, browser, tmp_path, request
):
    (tmp_path / "first.csv").write_text("question,answer\n<b>Bold?</b>,<i>No.</i>\nLong?," + "x" * 600)
    (tmp_path / "own.jinja").write_text(OWN_TEMPLATE)
    write_sums(tmp_path / "held-out.jsonl", 4)
    lab.cli("datasets", "set", "more", f"birch={Path(settings['dataset']).parent}")
    own = {"dataset": ["first.csv", "dataset:more/sums.jsonl"], "eval_dataset": "held-out.jsonl"}
    own |= {"chat_template": "own.jinja", "keep": "best", "steps": 10**6}
    endless = lab.cli("submit", job_file(tmp_path, settings | own, resources={"cpus": 1}), "--json")
    assert "It trains on the CPU" in endless.stderr
    job = json.loads(endless.stdout)["id"]
    request.addfinalizer(lambda: lab.post(f"/jobs/{job}/cancel") and lab.ended(job))

    page = log_in(browser, lab)
    page.goto(f"/jobs/{job}")
    expect(page.locator("#examples pre")).to_have_text("[user]<b>Bold?</b></s>[assistant]<i>No.</i></s>")
    expect(page.locator("#examples pre mark")).to_have_text("<i>No.</i></s>")
    expect(page.locator("#job-state")).to_have_text("Running")
    page.locator("#examples .heading a").click()
    expect(page.locator("#examples .remarks")).to_contain_text(re.compile(r"Cut 1 row \(first.csv,? line 3"))
    expect(page.locator("#examples")).to_contain_text("sums.jsonl, line 1")
    assert "<i>No.</i>" in lab.cli("examples", job).stdout

    # The rerun joins the process that is loaded, and uploads what it names.
    (tmp_path / "own.jinja").write_text(OWN_TEMPLATE.replace("]", "]:"))
    changes = ("adapter.steps=4", "adapter.chat_template=own.jinja")
    done = json.loads(lab.cli("rerun", job, *changes, "--json", cwd=tmp_path).stdout)
    done = lab.ended(done["id"])
    assert "1 row was cut to max_length" in done["detail"] and "Kept the weights" in done["detail"]
    lab.cli("download", done["id"], "--out", tmp_path / "got")
    assert "[assistant]:" in (tmp_path / "got/chat_template.jinja").read_text()
    assert not (tmp_path / "got/examples.json").exists()

    write_sums(tmp_path / "next.jsonl", 3)
    data = "dataset=[next.jsonl, dataset:more/sums.jsonl]"
    more = json.loads(
        lab.cli("adapters", "continue", done["adapter_id"], data, "--json", cwd=tmp_path).stdout
    )
    adapter = lab.get(f"/adapters/{lab.ended(more['id'])['adapter_id']}")
    assert sorted(adapter["file_names"].values()) == ["held-out.jsonl", "next.jsonl", "own.jinja"]
    assert b"63 examples to train on and 4 held out" in lab.log(more["id"])
    [first, *_] = lab.cli_json("examples", more["id"])["examples"]
    assert first["file"] == "next.jsonl" and first["parts"][0]["text"].endswith("[assistant]:")
    assert page.problems == []


def test_the_form_takes_a_corrected_file_and_a_method_trains_on_pairs_and_is_cloned(
    lab, settings, browser, tmp_path
):
    page, file = log_in(browser, lab), tmp_path / "pairs.jsonl"
    error = page.locator(".field:has(#id_dataset) p.problem")
    page.goto("/submit?kind=adapter")
    for name, value in {
        "base_model": settings["base_model"],
        "epochs": "2",
        "lr": "3e-3",
        "cpus": "1",
    }.items():
        page.fill(f"#id_{name}", value)

    def upload():
        with page.expect_response("**/uploads"):
            page.set_input_files("#dataset-file", file)
        expect(page.locator("#upload-status")).to_have_text("Uploaded pairs.jsonl.")
        # With the file still chosen, a browser would tell of no change when it is picked again.
        assert page.input_value("#dataset-file") == ""

    file.write_text('{"promt": "1 + 1", "chosen": "2", "rejcted": "3"}')
    upload()
    page.click("#send")
    expect(error).to_contain_text("pairs.jsonl, line 1")
    expect(page.locator("#upload-status")).to_have_text("Uploaded pairs.jsonl.")
    write_preferences(file)
    upload()
    expect(error).to_have_count(0)
    page.click("#send")
    expect(error).to_contain_text("method: dpo")
    page.select_option("#id_method", "dpo")
    expect(error).to_have_count(0)
    page.click("#send")

    expect(page.locator("#job-state")).to_have_text("Succeeded", timeout=180_000)
    expect(page.locator("#timing")).to_contain_text("card 0")
    expect(page.locator("#charts h3", has_text="reward_margin")).to_have_count(2)
    expect(page.locator("#examples h3")).to_have_text([re.compile("chosen"), re.compile("rejected")])
    assert lab.job(page.url.rpartition("/")[2])["metrics"]["reward_margin"] > 0
    page.get_by_role("link", name="Clone").click()
    expect(page.locator("#upload-status")).to_have_text("Uploaded pairs.jsonl.")
    assert [page.input_value(f"#id_{name}") for name in ("method", "epochs")] == ["dpo", "2"]
    page.fill("#id_dataset", "/nfs/other.jsonl")
    expect(page.locator("#upload-status")).to_have_text("")
    assert [problem for problem in page.problems if "422" not in problem] == []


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
