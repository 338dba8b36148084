"""What is deleted for its age, and what never is."""

from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.core import blobs
from fleet.maintenance import retention
from tests.support.archives import tar_of


@pytest.fixture(autouse=True)
def commits_at_once(monkeypatch):
    monkeypatch.setattr("django.db.transaction.on_commit", lambda work: work())


def after(days):
    retention.apply(timezone.now() + timedelta(days=days))


def stored_blobs():
    return {path.read_bytes() for path in blobs.stored("blobs").rglob("*") if path.is_file()}


@pytest.fixture
def node(host):
    return host()


def failed_job(api, node, **spec):
    job = api.submit(**spec)
    node.start()
    node.put(job, "result", b"the result")
    node.checkpoint(job, {"step": b"the checkpoint"})
    node.end(job, "exit_code", log=b"the log", metrics=b'{"loss": 1}\n')
    return job


def test_each_kind_of_file_goes_at_its_own_age_and_the_job_says_so(api, node):
    code = tar_of({"a.py": "pass"})
    job = failed_job(api, node, code=api.upload(code))
    after(59)
    assert stored_blobs() == {code, b"the result", b"the checkpoint"}
    after(61)
    assert stored_blobs() == {code, b"the result"}
    after(181)
    assert stored_blobs() == {b"the result"} and b"".join(api.get(f"/jobs/{job}/logs")) == b"the log"
    assert "again" in api.post(f"/jobs/{job}/retry").json()["detail"]
    after(36500)
    assert "GPUFLEET_KEEP_LOGS" in api.get(f"/jobs/{job}/logs").json()["detail"]
    assert stored_blobs() == {b"the result"} and api.get(f"/jobs/{job}/metrics").json()["items"] == [
        {"loss": 1}
    ]
    assert [text.split(" was")[0] for text in api.events(job)[-2:]] == ["Its checkpoint", "Its log"]
    assert "deleted" in api.page(f"/jobs/{job}")


def test_nothing_of_a_job_that_has_not_ended_is_deleted(api, node, settings):
    settings.KEEP_ARTIFACTS_S = 1
    job = failed_job(api, node, code=api.upload(tar_of({"a.py": "pass"})), retries=1)
    before = stored_blobs()
    after(36500)
    assert stored_blobs() == before and len(before) == 3
    assert b"".join(api.get(f"/jobs/{job}/logs", attempt=1)) == b"the log"


def test_results_stay_for_a_job_that_waits_to_read_them(api, node, settings):
    settings.KEEP_ARTIFACTS_S = 86400
    parent = api.submit()
    node.start()
    node.put(parent, "result", b"the result")
    node.end(parent)
    child = api.submit(after=[parent], resources={"gpus": 1}, wait_for_hardware=True)
    after(2)
    assert stored_blobs() == {b"the result"}
    api.post(f"/jobs/{child}/cancel")
    after(2)
    assert stored_blobs() == set()


def test_no_file_goes_while_a_backup_runs(api, node):
    job = failed_job(api, node)
    with blobs.nothing_deleted():
        after(400)
        assert b"the checkpoint" in stored_blobs() and api.get(f"/jobs/{job}/logs").status_code == 200
    after(400)
    assert b"the checkpoint" not in stored_blobs() and api.get(f"/jobs/{job}/logs").status_code == 410
