import hashlib
import io
import json
import zipfile

import numpy as np
import pytest
from safetensors.numpy import save

SOUND = save({"lora_A.weight": np.ones((2, 4), np.float32)})


@pytest.fixture
def trained(api, host):
    def train(weights):
        node = host()
        adapter = {"base_model": "lab/tiny", "dataset": api.upload(b'{"text": "hi"}'), "rank": 2}
        job = api.submit(None, kind="adapter", adapter=adapter, resources={"cpus": 1})
        node.start()
        node.put(job, "adapter_config.json", b'{"r": 2}')
        if weights is not None:
            node.put(job, "adapter_model.safetensors", weights)
        node.put(
            job, "training.json", json.dumps({"steps": 5, "val_loss": 1.5, "data_sha256": "ab"}).encode()
        )
        node.end(job)
        train.node = node
        return api.job(job)

    return train


def test_a_sound_adapter_is_registered_and_downloads_as_a_zip(api, trained):
    job = trained(SOUND)
    [adapter] = api.get("/adapters").json()["items"]
    assert (adapter["id"], adapter["sha256"]) == (job["adapter_id"], hashlib.sha256(SOUND).hexdigest())
    archive = zipfile.ZipFile(io.BytesIO(b"".join(api.get(f"/adapters/{adapter['id']}/download"))))
    assert archive.read("adapter_model.safetensors") == SOUND
    assert "adapter_config.json" in archive.namelist()
    assert "lab/tiny" in api.page("/adapters")


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        (None, "wrote no"),
        (save({}), "no tensors"),
        (save({"a": np.array([1, np.nan], np.float32)}), "NaN"),
        (save({"a": np.array([np.inf], np.float16)}), "infinity"),
        (SOUND[:-1], "cut short"),
        (b"not tensors", "not a safetensors file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_training_that_exits_0_with_a_bad_file_fails_and_registers_nothing(api, trained, weights, words):
    job = trained(weights)
    assert (job["state"], job["reason"], job["adapter_id"]) == ("failed", "bad_adapter", None)
    assert words in job["detail"]
    assert api.get("/adapters").json()["items"] == []


def test_an_adapter_keeps_its_record_and_is_found_by_its_tags(api, trained):
    path = f"/adapters/{trained(SOUND)['adapter_id']}"
    tagged = api.client.put(f"/api/v1{path}/tags", {"tags": ["Best", "v2"]}, "application/json")
    assert tagged.status_code == 200
    [found] = api.get("/adapters", tag="best").json()["items"]
    assert (found["tags"], found["val_loss"], found["data_sha256"]) == (["best", "v2"], 1.5, "ab")
    assert found["settings"]["rank"] == 2
    assert api.get("/adapters", tag="v").json()["items"] == []
    assert "best v2" in api.page(path)


@pytest.mark.parametrize(
    ("action", "body", "folder"),
    [
        ("continue", {"adapter": {"steps": 9}}, "adapter"),
        ("merge", {}, None),
        ("try", {"prompt": "$(x)"}, None),
    ],
)
def test_a_job_made_from_an_adapter_gets_its_files_and_is_its_owners_to_make(
    api, person, trained, action, body, folder
):
    parent = trained(SOUND)
    path = f"/adapters/{parent['adapter_id']}/{action}"
    assert person("ann").post(path, body).status_code == 403
    job = api.post(path, body).json()["id"]
    trained.node.answer(weights_mb=1)
    assert trained.node.start() == [job]
    assert trained.node.files_for(job)[f"inputs/{folder or parent['id']}/adapter_model.safetensors"] == SOUND


def test_another_person_cant_get_at_an_adapter_through_a_job(api, person, trained):
    parent, ann = trained(SOUND), person("ann")
    number = parent["adapter_id"]
    adapter = {"base_model": "lab/tiny", "dataset": "/data", "rank": 2, "init_from": number}
    refused = ann.post("/jobs", {"kind": "adapter", "adapter": adapter})
    assert f"you have no adapter {number}" in refused.json()["detail"]
    child = ann.submit(after=[parent["id"]])
    assert trained.node.start() == [child]
    assert trained.node.files_for(child) == {}
    shown = ann.get(f"/adapters/{number}").json()
    assert (shown["settings"], shown["data_sha256"]) == ({}, None)
    theirs = {"base_model": "lab/tiny", "dataset": parent["spec"]["adapter"]["dataset"]}
    assert "not an upload of yours" in ann.post("/jobs", {"kind": "adapter", "adapter": theirs}).text
