"""Checkpoints on the server, and transfers that resume."""

import hashlib
from urllib.parse import urlencode

from fleet.core.blobs import blob_path
from tests.fleet.test_lifecycle import later

DATA = bytes(range(256)) * 10
WHOLE = {"sha256": hashlib.sha256(DATA).hexdigest(), "size": len(DATA)}


def is_stored(data):
    return blob_path(hashlib.sha256(data).hexdigest()).exists()


def test_a_job_goes_on_from_the_last_sealed_checkpoint_of_a_node_that_was_lost(
    api, host, django_capture_on_commit_callbacks
):
    lost, job = host(), api.submit(retries=1)
    lost.start()
    with django_capture_on_commit_callbacks(execute=True):
        lost.checkpoint(job, {"step-1/state": b"one"})
        lost.checkpoint(job, {"step-2/state": b"two"})
    assert not is_stored(b"one")
    lost.checkpoint(job, {"step-3/state": b"half sent"}, seal=False)
    later(60)
    api.post("/nodes/birch/declare-dead")
    lost.checkpoint(job, {"step-4/state": b"too late"})

    other = host("cedar")
    api.submit(resources={"node": "birch"})
    assert other.start() == [job]
    assert other.files_for(job) == {"checkpoint/step-2/state": b"two"}
    with django_capture_on_commit_callbacks(execute=True):
        other.end(job)
    assert not is_stored(b"two") and not is_stored(b"half sent")


def put(api, body, **more):
    url = f"/api/v1/uploads/resumable?{urlencode(WHOLE | more)}"
    return api.client.generic("PUT", url, body, "application/octet-stream", CONTENT_LENGTH=str(len(body)))


def test_an_upload_must_be_the_bytes_it_claims_and_a_hash_is_no_substitute_for_them(api, person):
    assert "sha256" in put(api, DATA[::-1]).json()["detail"]
    assert "has 0 bytes" in put(api, DATA[5:], offset=5).json()["detail"]
    assert put(api, DATA).json()["ref"] == f"upload:{WHOLE['sha256']}"
    assert api.get("/uploads/resumable", **WHOLE).json() == {"received_bytes": len(DATA)}
    assert put(api, b"", offset=len(DATA)).status_code == 201
    ann = person("ann")
    assert ann.get("/uploads/resumable", **WHOLE).json() == {"received_bytes": 0}
    assert put(ann, b"", offset=len(DATA)).status_code == 409
