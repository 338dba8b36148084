"""Stored bytes stay while a row names them, and go soon after the last one."""

import hashlib

import pytest

from fleet.core import blobs
from fleet.jobs.storage import artifacts


@pytest.fixture
def running(api, host, monkeypatch):
    monkeypatch.setattr("django.db.transaction.on_commit", lambda work: work())
    node, job = host(), api.submit()
    node.start()
    return node, job


def is_stored(data):
    return blobs.blob_path(hashlib.sha256(data).hexdigest()).exists()


def test_a_checkpoint_that_was_replaced_during_an_upload_goes_soon_after(running):
    node, job = running
    node.checkpoint(job, {"model": b"first"})
    with blobs.nothing_deleted():
        node.checkpoint(job, {"model": b"second"})
    assert is_stored(b"first")
    node.checkpoint(job, {"model": b"third"})
    artifacts.delete_put_off()
    assert [is_stored(data) for data in (b"first", b"second", b"third")] == [False, False, True]


def test_examples_that_come_again_under_another_name_keep_their_bytes(running):
    node, job = running
    node.put(job, "first.json", b"{}", "examples")
    whole = f"sha256={hashlib.sha256(b'{}').hexdigest()}&size=2&offset=2"
    url = f"/launches/{node.launches[job]}/files/examples/second.json?{whole}"
    assert node.call(url, b"", method="put", content_type="application/octet-stream").status_code == 200
    assert is_stored(b"{}")
