import pytest

from fleet.jobs.models import Event, Job, Project
from tests.fleet.standins import card


@pytest.mark.parametrize(
    ("job", "field", "remedy"),
    [
        ({"priorty": 3}, "priorty", "did you mean priority"),
        ({"resources": {"gpu": 1}}, "resources.gpu", "did you mean gpus"),
        ({"vram": "8GiB"}, "vram", "under resources"),
        ({"resources": {"vram": 8}}, "resources.vram", "8GiB"),
        ({"resources": {"ram": "8"}}, "resources.ram", "no unit"),
        ({"resources": {"gpus": -1}}, "resources.gpus", "greater than or equal to 0"),
        ({"retries": -1}, "retries", "greater than or equal to 0"),
        ({"resources": {"vram": "30000MiB"}}, "resources.vram", "24 GiB"),
        ({"resources": {"gpus": 3}}, "resources.gpus", "wait_for_hardware"),
        ({"resources": {"node": "nowhere"}}, "resources.node", "wait_for_hardware"),
        ({"time_limit": 60}, "time_limit", "60m"),
        ({"after": [999]}, "after", "no job 999"),
        ({"code": "."}, "code", "uploads"),
        ({"name": "a\0b"}, "name", "NUL"),
        ({"command": []}, "command", "empty"),
    ],
)
def test_a_bad_job_gets_a_422_naming_the_field_and_stores_nothing(api, host, job, field, remedy):
    host(cards=[card()])
    response = api.post("/jobs", {"command": "true", "project": "new", **job})
    assert response.status_code == 422
    assert response.json()["detail"].startswith(f"{field}: ")
    assert remedy in response.json()["detail"]
    assert not (Job.objects.exists() or Event.objects.exists() or Project.objects.exists())


@pytest.mark.parametrize("body", ["{", "[]", '"text"', '{"command": "x", "priority": NaN}'])
def test_a_body_that_is_no_job_gets_a_4xx(api, body):
    assert api.post("/jobs", body).status_code in (400, 422)


def test_hardware_that_is_only_declared_counts_as_able_to_fit(api):
    api.client.post("/api/v1/nodes/import", "name,gpus,gpu_type,vram_mb\natlas,8,a100,81920", "text/csv")
    job = api.job(api.submit(resources={"gpus": 8}))
    assert job["state"] == "queued"
    assert "offline" in job["placement"]["summary"]


def test_a_job_may_wait_for_hardware_that_has_not_come(api, host):
    job = api.submit(resources={"gpus": 1}, wait_for_hardware=True)
    host(cards=[card()])
    api.submit()
    assert api.job(job)["state"] == "running"


def test_the_same_idempotency_key_gives_the_same_job_and_refuses_another(api, host):
    host()
    first, again, other = (
        api.post("/jobs", {"command": command}, headers={"Idempotency-Key": "k"}) for command in "aab"
    )
    assert first.json()["id"] == again.json()["id"]
    assert (other.status_code, Job.objects.count()) == (409, 1)


def test_a_preview_gives_placement_and_eta_and_stores_nothing(api, host):
    host(cards=[card()])
    preview = api.post("/jobs/preview", {"command": "true", "resources": {"vram": "8GiB"}}).json()
    assert (preview["placement"]["nodes"], preview["eta"]["start_p50_s"]) == (["birch"], 0)
    assert not Job.objects.exists()


def test_a_malformed_data_set_is_refused_with_its_line_numbers(api, host):
    host()
    ref = api.upload(b'{"text": "fine"}\n{"text": \n{"txt": "x"}\n')
    response = api.post("/jobs", {"kind": "adapter", "adapter": {"base_model": "m", "dataset": ref}})
    assert response.status_code == 422
    assert "line 2" in response.json()["detail"] and "line 3" in response.json()["detail"]


def test_an_upload_is_stored_once_by_content_and_refused_past_the_limit(api, settings):
    assert api.upload(b"same") == api.upload(b"same")
    settings.MAX_UPLOAD_BYTES = 3
    assert api.client.post("/api/v1/uploads", b"four", "application/octet-stream").status_code == 413


def test_a_list_is_paged_by_cursor(api, host):
    host()
    ids = [api.submit() for _ in range(3)]
    first = api.get("/jobs", limit=2).json()
    rest = api.get("/jobs", limit=2, cursor=first["next"]).json()
    assert [job["id"] for job in first["items"] + rest["items"]] == ids[::-1]
    assert rest["next"] is None
    assert api.get("/jobs", cursor="x").status_code == 422


def test_users_text_stays_text_on_every_page(api, host):
    markup = "<script>alert(1)</script>"
    node = host(cards=[card(name=markup)])
    job = api.submit(markup, name=markup, resources={"gpus": 1})
    node.start()
    api.post("/nodes/birch/cordon", {"reason": markup})
    api.submit(markup)
    for path in ("/", "/jobs", f"/jobs/{job}", f"/jobs/{job + 1}", "/nodes/birch", "/timeline"):
        page = api.page(path)
        assert markup not in page
        assert "&lt;script&gt;" in page
