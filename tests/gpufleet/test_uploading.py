"""Which of a fine-tune's files are uploaded, and what the job calls them afterwards."""

import pytest

from gpufleet.errors import UserError
from gpufleet.spec import JobSpec
from gpufleet.uploading import Uploader


@pytest.fixture
def sent(tmp_path, monkeypatch):
    """The names that were sent. Each file's ref is its name."""
    names = []
    monkeypatch.setattr(Uploader, "_send", lambda _, file, name: names.append(name) or f"upload:{name}")
    for name in ("a.txt", "b.jsonl", "c.jsonl"):
        (tmp_path / name).write_text('{"text": "hi"}\n')
    (tmp_path / "t.jinja").write_text("{{ messages }}")
    return names


def fine_tune(sweep=None, **settings):
    return {"kind": "adapter", "adapter": {"base_model": "lab/base", **settings}, "sweep": sweep}


def test_a_sweep_over_files_sends_each_once_and_gives_each_job_the_names_of_its_own(tmp_path, sent):
    elsewhere = ["lab/rows", "/nfs/rows", "dataset:rows/x"]
    sweep = {
        "dataset": [["a.txt", "b.jsonl"], "b.jsonl", elsewhere],
        "adapter.chat_template": [None, "t.jinja"],
    }
    spec = Uploader(tmp_path, None).resolve(JobSpec.parse(fine_tune(sweep, eval_dataset="c.jsonl")))
    jobs = [one for _, one in spec.variants()]
    assert sorted(sent) == ["a.txt", "b.jsonl", "c.jsonl", "t.jinja"]
    assert jobs[1].to_json()["adapter"] == {
        "base_model": "lab/base",
        "dataset": ["upload:a.txt", "upload:b.jsonl"],
        "eval_dataset": "upload:c.jsonl",
        "chat_template": "upload:t.jinja",
    }
    assert jobs[2].file_names == {"upload:b.jsonl": "b.jsonl", "upload:c.jsonl": "c.jsonl"}
    assert spec.variants()[1][0] == {"dataset": ["a.txt", "b.jsonl"], "adapter.chat_template": "t.jinja"}
    assert jobs[4].adapter.dataset == ["hf://datasets/lab/rows", *elsewhere[1:]]


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (fine_tune(dataset="a.txt", chat_template="lab/missing.jinja"), "chat_template: .* is not a file"),
        (fine_tune(dataset="a.txt", eval_dataset="missing.jsonl"), "eval_dataset: .* is not a file"),
        (fine_tune({"method": ["sft", "dpo"]}, dataset="b.jsonl"), "b.jsonl line 1: has no chosen"),
    ],
)
def test_nothing_is_sent_unless_every_file_suits_every_job(tmp_path, sent, job, words):
    with pytest.raises(UserError, match=words):
        Uploader(tmp_path, None).resolve(JobSpec.parse(job))
    assert sent == []


def test_a_change_uploads_only_the_files_that_it_names_and_reads_them_afresh(tmp_path, sent):
    job = fine_tune(dataset="upload:old", format="csv", eval_dataset=str(tmp_path / "c.jsonl"))
    changes = Uploader(tmp_path, None).changed_files(job, {"adapter.dataset": "b.jsonl"})
    assert changes == {"adapter.dataset": "upload:b.jsonl", "file_names.upload:b.jsonl": "b.jsonl"}
    assert sent == ["b.jsonl"]
