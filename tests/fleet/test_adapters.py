import hashlib
import io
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
        node.end(job)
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
