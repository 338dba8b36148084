"""What a fine-tune learned from: its rendered examples, its lost rows, and how its results compare."""

import io
import json
import zipfile

import pytest

from fleet.jobs.storage import artifacts
from tests.fleet.test_retention import after, stored_blobs
from tests.fleet.test_sharing import job_file, submit, succeed

CPU = {"resources": {"cpus": 1}}


@pytest.fixture
def commits_at_once(monkeypatch):
    monkeypatch.setattr("django.db.transaction.on_commit", lambda work: work())


def send_examples(node, job, answer, **more):
    parts = [{"text": "<user>hi", "learned": False}, {"text": answer, "learned": True}]
    preview = {
        "examples": [{"line": 1, "parts": parts, "problem": None, "tokens": 9, "learned_tokens": 4}],
        "rows": 3,
        "max_length": 512,
        "example_count": 1,
        "mean_tokens": 9,
        "longest_tokens": 9,
        "remarks": [{"kind": "skipped", "text": "has no answer", "rows": 2, "places": ["line 2", "line 3"]}],
    }
    node.put(job, "examples.json", json.dumps(preview | more).encode(), "examples")


def learned(api, job, **params):
    return api.get(f"/jobs/{job}/examples", **params).json()["examples"][0]["parts"][1]["text"]


def test_examples_show_while_it_runs_outlast_its_checkpoints_and_stay_out_of_the_adapter(api, host):
    node = host()
    job = submit(api, **CPU)
    node.start()
    assert "no examples yet" in api.get(f"/jobs/{job}/examples").json()["detail"]
    send_examples(node, job, "<script>x</script>")
    node.checkpoint(job, {"state": b"1"})
    for path in (f"/jobs/{job}", f"/jobs/{job}?part=examples", f"/jobs/{job}/examples"):
        page = api.page(path)
        assert "&lt;user&gt;hi<mark>&lt;script&gt;x&lt;/script&gt;</mark>" in page
        assert "Skipped 2 rows (line 2, line 3): each has no answer." in page

    succeed(node, job)
    after(36500)
    assert learned(api, job) == "<script>x</script>"
    download = api.get(f"/adapters/{api.job(job)['adapter_id']}/download")
    assert "examples.json" not in zipfile.ZipFile(io.BytesIO(b"".join(download))).namelist()
    assert "examples.json" not in api.get(f"/jobs/{job}/artifacts").text
    assert not any("checkpoint" in text for text in api.events(job))


def test_a_failed_job_keeps_each_attempts_last_examples_until_its_files_expire(
    api, host, settings, commits_at_once
):
    node = host()
    job = submit(api, **CPU)
    node.start()
    send_examples(node, job, "replaced")
    send_examples(node, job, "first", refusal="line 2: has tools")
    node.end(job, "exit_code")
    artifacts.delete_put_off()
    assert len(stored_blobs()) == 1 and "line 2: has tools" in api.page(f"/jobs/{job}")
    api.post(f"/jobs/{job}/retry")
    node.answer(weights_mb=1)
    node.start()
    assert learned(api, job) == "first"
    send_examples(node, job, "second")
    node.end(job, "exit_code")
    assert (learned(api, job), learned(api, job, attempt=1)) == ("second", "first")
    settings.KEEP_ARTIFACTS_S = 1
    after(1)
    assert (
        stored_blobs() == set()
        and "deleted for their age" in api.get(f"/jobs/{job}/examples").json()["detail"]
    )


def test_a_damaged_file_or_another_kind_of_job_has_no_examples(api, host):
    node = host()
    job, command = submit(api, **CPU), api.submit()
    node.start()
    node.put(job, "examples.json", b'{"examples": 7', "examples")
    assert api.get(f"/jobs/{job}/examples").status_code == 404 and api.page(f"/jobs/{job}")
    assert "is no fine-tune" in api.get(f"/jobs/{command}/examples").json()["detail"]


def test_skipped_and_cut_rows_are_said_on_the_job_and_the_adapter_and_are_no_early_stop(api, host):
    node = host()
    job = submit(api, **CPU)
    node.start()
    succeed(node, job, examples_skipped=1200, examples_cut=1, data_remarks=["Cut 1 row: <i>\0", 7])
    ended = api.job(job)
    assert ended["reason"] == "completed"
    assert "1,200 rows were skipped and 1 row was cut to max_length" in ended["detail"]
    page = api.page(f"/adapters/{ended['adapter_id']}")
    assert "1,200 rows were skipped" in page and "Cut 1 row: &lt;i&gt;" in page


def points(*losses):
    lines = ({"step": n, "val_loss": one, "val_reward_margin": n} for n, one in enumerate(losses, start=1))
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@pytest.mark.parametrize(("keep", "winner", "margin"), [("best", 0, 2), ("last", 1, 3)])
def test_a_sweep_ranks_by_the_weights_that_are_kept(api, host, keep, winner, margin):
    node = host()
    jobs = api.post("/sweeps", job_file({"keep": keep}, sweep={"seed": [0, 1]}, **CPU)).json()["job_ids"]
    node.answer(weights_mb=1)
    node.start()
    curves = dict(zip(jobs, (points(3, 1, 4), points(3, 2.5, 2)), strict=True))

    def leader():
        first = api.get(f"/sweeps/{api.job(jobs[0])['sweep_id']}").json()["leaderboard"][0]
        return first["job_id"], first["metrics"]["val_reward_margin"]

    for job, curve in curves.items():
        node.report(job, metrics=curve)
    assert leader() == (jobs[winner], margin)
    for job, kept in zip(
        jobs, ({"val_loss": 1, "kept_step": 2}, {"val_loss": 2, "kept_step": 3}), strict=True
    ):
        succeed(node, job, curves[job], **kept if keep == "best" else {"val_loss": 4, "kept_step": 2})
    assert leader() == (jobs[winner], margin)
    assert ("Kept the weights of step 2" in api.job(jobs[0])["detail"]) == (keep == "best")


def test_compare_names_adapters_by_id_and_tells_hidden_data_from_different_data(api, host, person):
    node, ann = host(), person("ann")
    api.put("/projects/own")
    api.put("/projects/own/members/ann")
    api.submit(project="own")  # So that a job's id is not its adapter's.
    owners = [(ann, "aa", {}), (person("bob"), "aa", {}), (ann, "bb", {}), (ann, "aa", {"method": "dpo"})]
    ids = []
    for owner, data, settings in owners:
        job = submit(owner, settings, name="same", **CPU, **{"project": "own"} if owner is ann else {})
        node.start()
        succeed(node, job, data_sha256=data)
        ids.append(api.job(job)["adapter_id"])

    def compared(other):
        return ann.page(f"/adapters/compare?id={ids[0]}&id={ids[other]}")

    hidden = compared(1)
    assert "different data" not in hidden and f"settings of adapter {ids[1]} are hidden from you" in hidden
    assert "base_model" not in hidden
    assert hidden.count(f"Adapter {ids[1]}: same") == 2  # Its column, and its curves.
    assert "different data" in compared(2)
    assert all(words in compared(3) for words in ("different scales", ">sft<", ">dpo<"))
