"""The files that a fine-tune names: how they are checked, kept, handed out and changed."""

import json

import pytest

from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec
from gpufleet.uploading import Uploader
from tests.fleet.standins import plan
from tests.fleet.test_retention import after
from tests.fleet.test_sharing import job_file, submit, succeed

CPU = {"resources": {"cpus": 1}}
TEMPLATE = b"{% for message in messages %}{{ message.content }}{% endfor %}"
PAIR = json.dumps({"prompt": "a?", "chosen": "yes", "rejected": "no"}).encode()
PICTURE = json.dumps([{"messages": [{"role": "user", "content": "<image>"}], "images": ["1.jpg"]}]).encode()


def rows(word):
    return json.dumps({"question": word, "answer": "yes"}).encode()


def by_form(api, **fields):
    sent = {"kind": "adapter", "base_model": "lab/base", "cpus": "1", **fields}
    return api.browser.post("/submit", sent | {"uploads": json.dumps(fields.get("uploads", {}))})


@pytest.mark.parametrize(
    ("name", "data", "given", "words"),
    [
        ("misspelt.csv", b"questoin,answer\nWhat is 1 + 1?,2\n", {}, "line 1: the header needs"),
        ("headless.CSV", b"What is it, then?, It is this.\nAnd that?, So.\n", {}, "line 1: the header needs"),
        ("one.csv", b"It was a dark night.\nIt rained.\n", {}, "line 1: the header needs"),
        ("one.csv", b"It was a dark night.\nIt rained.\n", {"format": "text"}, None),
        ("notes.txt", b"questoin,answer\nWhat is 1 + 1?,2\n", {}, None),
        ("pairs.jsonl", PAIR, {}, "set method: dpo"),
        ("pairs.jsonl", PAIR, {"method": "dpo"}, None),
        ("rows.jsonl", rows("a"), {"method": "dpo"}, "has no chosen and rejected"),
        ("pictures.json", PICTURE, {}, "has images"),
    ],
)
def test_the_cli_rest_and_the_form_judge_a_file_alike(api, host, tmp_path, name, data, given, words):
    host()
    (tmp_path / name).write_bytes(data)
    ref = api.upload(data)
    try:
        Uploader(tmp_path, None).resolve(JobSpec.parse(job_file({"dataset": name, **given})))
        cli = ""
    except InvalidInput as error:
        cli = str(error)
    rest = api.post("/jobs", job_file({"dataset": ref, **given}, file_names={ref: name}))
    form = by_form(api, dataset=name, uploads={"dataset": {name: ref}}, **given)
    if words:
        assert (rest.status_code, form.status_code) == (422, 422)
        assert all(words in said and name in said for said in (cli, rest.json()["detail"], form.text))
    else:
        assert (cli, rest.status_code, form.status_code) == ("", 201, 302)
        assert rest.json()["spec"]["adapter"].get("format") == given.get("format")


def test_a_verdict_on_an_upload_holds_for_its_name_and_method_alone(api, host):
    host()
    prose, pair = api.upload(b"It was a dark night.\nIt rained.\n"), api.upload(PAIR)
    submit(api, {"dataset": prose})
    submit(api, {"dataset": pair, "method": "dpo"})
    assert api.post("/jobs", job_file({"dataset": prose}, file_names={prose: "a.csv"})).status_code == 422
    assert api.post("/jobs", job_file({"dataset": pair})).status_code == 422


def test_a_path_typed_after_an_upload_is_not_read_as_that_upload_was(api, host):
    host()
    answer = by_form(api, dataset="/nfs/rows.jsonl", uploads={"dataset": {"a.txt": api.upload(b"Words.")}})
    spec = api.get(answer.url).json()["spec"]
    assert spec["adapter"] == {"base_model": "lab/base", "dataset": "/nfs/rows.jsonl"}
    assert "file_names" not in spec


@pytest.mark.parametrize(
    ("setting", "data", "words"),
    [
        ("eval_dataset", b'{"txet": 1}', "adapter.eval_dataset: line 1"),
        ("chat_template", b"no braces", "adapter.chat_template: holds no template"),
        ("chat_template", b"{{ \xff }}", "adapter.chat_template: line 1 is not UTF-8"),
    ],
)
def test_each_file_is_checked_under_its_own_setting(api, host, setting, data, words):
    host()
    assert words in api.post("/jobs", job_file({setting: api.upload(data)})).json()["detail"]


@pytest.fixture
def files(api):
    first, second, held_out = (api.upload(rows(word)) for word in "abc")
    return {"dataset": [first, second], "eval_dataset": held_out, "chat_template": api.upload(TEMPLATE)}


def refs_in(files):
    return [*files["dataset"], files["eval_dataset"], files["chat_template"]]


def test_every_file_outlives_retention_and_reaches_the_node_that_has_the_named_data(api, host, files):
    birch, cedar = host(), host("cedar")
    api.put("/datasets/more", paths={"cedar": "/mnt/more"})
    names, unused = {files["chat_template"]: "tools.jinja"}, api.upload(b"unused")
    job = submit(
        api, files | {"dataset": [*files["dataset"], "dataset:more/a.jsonl"]}, file_names=names, **CPU
    )
    assert (birch.start(), cedar.start()) == ([], [job])
    assert cedar.orders[job]["file_names"] == names and "file_names" not in cedar.orders[job]["spec"]

    def fetched(ref):
        return cedar.call(f"/launches/{cedar.launches[job]}/blobs/{ref[7:]}", None, method="get").status_code

    assert fetched(unused) == 404
    after(36500)
    assert [fetched(ref) for ref in refs_in(files)] == [200] * 4
    submit(api, files)
    assert "has expired" in api.post("/jobs", job_file({"dataset": unused})).text


def test_a_project_shares_the_uploads_that_its_jobs_use_and_none_that_they_mention(api, host, person, files):
    host()
    ann, private = person("ann"), api.upload(rows("private"))
    api.put("/projects/vision")
    api.put("/projects/vision/members/ann")
    job = submit(api, files, project="vision")
    assert ann.post(f"/jobs/{job}/rerun").status_code == 201
    ann.submit(f"echo {private}", project="vision")
    assert "not an upload of yours" in ann.post("/jobs", job_file({"dataset": ["/data", private]})).text


def test_a_measured_peak_lowers_the_estimate_for_the_same_files_alone(api, host, files):
    node = host()
    job = submit(api, files)
    node.answer(weights_mb=1000, activations_mb=4000)
    node.start()
    succeed(node, job, peak_memory_mb=3000, device="cpu")
    same, other = (submit(api, files | changes) for changes in ({}, {"split": "test"}))
    assert [api.job(one)["memory"]["activations_mb"] for one in (same, other)] == [1500, 4000]


@pytest.mark.parametrize(
    ("before", "changes", "gone"),
    [
        ({"format": "text"}, {"dataset": ["/a.jsonl", "/b.jsonl"]}, "format"),
        ({"steps": 5}, {"epochs": 2}, "steps"),
        ({"warmup_steps": 5}, {"warmup_ratio": 0.1}, "warmup_steps"),
        ({"validation": 10}, {"eval_dataset": "/held-out"}, "validation"),
        ({"eval_dataset": "/held-out"}, {"validation": 10}, "eval_dataset"),
        ({"method": "dpo", "beta": 0.5}, {"method": "sft"}, "beta"),
    ],
)
def test_continuing_or_rerunning_drops_the_setting_that_a_change_replaces(api, host, before, changes, gone):
    node = host()
    job = submit(api, {"chat_template": "/tools.jinja", **before}, **CPU)
    node.start()
    succeed(node, job)
    continued = api.post(f"/adapters/{api.job(job)['adapter_id']}/continue", {"adapter": changes})
    rerun = api.post(
        f"/jobs/{job}/rerun", {"changes": {f"adapter.{key}": one for key, one in changes.items()}}
    )
    plan()
    for answer in (continued, rerun):
        settings = answer.json()["spec"]["adapter"]
        assert gone not in settings and settings["chat_template"] == "/tools.jinja"
        assert {key: settings[key] for key in changes} == changes
