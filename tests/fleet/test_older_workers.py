"""A worker of release 0.1.0 gets the fine-tunes that it can read, and no others."""

import json
from pathlib import Path

import pytest

from gpufleet import trainer_versions
from gpufleet.adapter_spec import AdapterSpec
from tests.fleet.standins import card, plan
from tests.fleet.test_sharing import base_launches, job_file, submit, succeed

RELEASED = json.loads((Path(__file__).parents[1] / "releases/0.1.0/openapi.json").read_text())
KNOWN = {
    name: set(RELEASED["components"]["schemas"][name]["properties"]) for name in ("JobSpec", "AdapterSpec")
}
ANSWER = {"weights_mb": 1000}
CPU = {"resources": {"cpus": 1}}
NEWER = [
    {"dataset": ["/a", "/b"]},
    {"columns": {"messages": "chat", "tools": "functions"}},
    {"split": "test"},
    {"eval_dataset": "/b"},
    {"eval_split": "test"},
    {"chat_template": "/tools.jinja"},
    {"use_rslora": True},
    {"modules_to_save": ["lm_head"]},
    {"method": "dpo", "beta": 0.5},
    {"warmup_ratio": 0.1},
    {"keep": "best"},
    {"offload": "disk"},
    {"shard": False},
    {"precision": "fp16"},
]


@pytest.fixture
def older(host):
    node = host("birch", [card()])
    del node.facts["trainer_version"]
    node.sync()
    return node


def upgrade(node):
    node.facts["trainer_version"] = trainer_versions.CURRENT
    node.sync()


def test_accumulating_on_several_cards_needs_a_newer_worker(api, older):
    job = job_file({"gradient_accumulation": 2}, resources={"gpus": 2})
    assert "too old for gradient_accumulation on several cards" in api.post("/jobs", job).json()["detail"]


def test_every_setting_that_it_lacks_keeps_a_job_from_it_and_the_refusal_says_so(api, older):
    assert {key for one in NEWER for key in one} >= set(AdapterSpec.model_fields) - KNOWN["AdapterSpec"]
    for settings in NEWER:
        refusal = api.post("/jobs", job_file(settings)).json()["detail"]
        assert f"The worker on birch is too old for {next(iter(settings))}" in refusal


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("a.txt", b"Some words.\n", "text"),
        ("a.txt", b'{"text": "hi"}\n', None),
        ("a.csv", b"text\nhi\n", "csv"),
    ],
)
def test_its_order_has_only_keys_that_it_knows_and_the_format_in_place_of_the_name(
    api, older, name, data, told
):
    ref = api.upload(data)
    job = submit(api, {"dataset": ref, "method": "sft", "keep": "last"}, file_names={ref: name}, **CPU)
    assert older.start() == [job]
    spec = older.orders[job]["spec"]
    assert set(spec) <= KNOWN["JobSpec"] and set(spec["adapter"]) <= KNOWN["AdapterSpec"]
    assert spec["adapter"].get("format") == told
    assert sum("birch has an older trainer" in text for text in api.events(job)) == 1
    succeed(older, job)
    assert set(api.get("/adapters").json()["items"][0]["settings"]) == KNOWN["AdapterSpec"]


def test_a_newer_job_waits_with_its_reason_and_joins_no_process_from_before_the_upgrade(api, older):
    plain, newer = submit(api), submit(api, {"method": "dpo"}, wait_for_hardware=True)
    assert [question["method"] for question in older.answer(**ANSWER)] == ["sft"]
    assert older.start() == [plain]
    assert "an up-to-date worker" in api.job(newer)["placement"]["summary"]

    upgrade(older)
    asked = [question for _ in range(2) for question in older.answer(**ANSWER)]
    assert (asked[-1]["method"], asked[-1]["device"]) == ("dpo", "cuda")
    assert older.start() == [newer] and len(base_launches(older)) == 2
    assert not any("older trainer" in text for text in api.events(newer))


def test_jobs_share_a_base_across_versions_only_on_a_node_that_knows_both(api, host, older):
    sweep = job_file(sweep={"use_rslora": [False, True]}, resources={"gpus": 1, "node": "birch"})
    plain, _ = api.post("/sweeps", sweep | {"wait_for_hardware": True}).json()["job_ids"]
    older.answer(**ANSWER)
    assert older.start() == [plain]

    cedar = host("cedar", [card()])
    both = api.post("/sweeps", sweep | {"resources": {"gpus": 1, "node": "cedar"}}).json()["job_ids"]
    plan()
    assert sorted(cedar.start()) == both and len(base_launches(cedar)) == 1


def test_a_worker_that_keeps_no_working_folder_gets_no_job_that_counts_on_one_and_says_so(api, host):
    old = host()
    old.facts["keeps_workdir"] = False
    old.sync()
    assert (
        "keeps working folders"
        in api.post("/jobs", {"command": "true", "resume_workdir": True}).json()["detail"]
    )
    job = api.submit(outputs=[], resume_workdir=False)
    old.start()
    assert old.orders[job]["spec"] == {"command": "true"} and "has an older worker" in "".join(
        api.events(job)
    )
