"""What a job names besides its resources: secrets, data sets and an environment."""

import pytest

from tests.fleet.standins import card, plan
from tests.fleet.test_sharing import ANSWER, base_launches, job_file
from tests.support.archives import tar_of


def refusal(api, **job):
    answer = api.post("/jobs", {"command": "true", **job})
    assert answer.status_code == 422
    return answer.json()["detail"]


def test_a_job_gets_only_the_secrets_it_names_and_its_owners_before_the_projects(api, host, person):
    node, ann = host(), person("ann")
    api.put("/projects/vision")
    api.put("/projects/vision/members/ann")
    for name in ("SHARED", "BOTH", "UNNAMED"):
        api.put(f"/secrets/{name}", value="the project's", project="vision")
    ann.put("/secrets/BOTH", value="her own")
    job, plain = ann.submit(project="vision", secrets=["SHARED", "BOTH"]), ann.submit(project="vision")
    node.start()
    assert node.orders[job]["secrets"] == {"SHARED": "the project's", "BOTH": "her own"}
    assert node.orders[plain]["secrets"] == {}
    assert "gpufleet secrets set SHARED" in refusal(ann, secrets=["SHARED"])
    assert "gpufleet secrets set BOTH" in refusal(person("bob"), secrets=["BOTH"])


def test_a_secret_that_is_gone_or_under_another_key_fails_the_claim_with_the_remedy(api, host, settings):
    node = host()
    api.put("/secrets/KEY", value="hunter2")
    api.submit(secrets=["KEY"])
    settings.VAULT_KEY = "another"
    node.sync()
    answer = node.call(f"/launches/{next(iter(node.wanted))}/claim", {"nonce": "one folder"})
    assert answer.status_code == 422 and "another vault key" in answer.json()["detail"]


@pytest.mark.parametrize(
    ("name", "value"), [("KEY", "hun"), ("hunter2!", "long enough"), ("GPUFLEET_X", "hunter2")]
)
def test_a_bad_secret_is_refused_without_being_quoted(api, name, value):
    answer = api.send("PUT", f"/secrets/{name}", {"value": value})
    assert answer.status_code == 422 and "hun" not in answer.json()["detail"]


def test_an_estimate_gets_the_secret_and_jobs_with_other_secrets_share_no_base(api, host):
    node = host()
    api.put("/secrets/HF_TOKEN", value="hunter2")
    api.submit(None, **job_file(secrets=["HF_TOKEN"]))
    assert node.send().json()["inquiries"][0]["env"] == {"HF_TOKEN": "hunter2"}
    api.submit(None, **job_file())
    node.answer(**ANSWER)
    node.start()
    assert len(base_launches(node)) == 2


def test_a_job_goes_where_its_data_is_and_is_told_the_path_there(api, host):
    birch, cedar = host(), host("cedar", cpus=1)
    api.put("/datasets/Scans", paths={"CEDAR": "/mnt/scans"})
    first, second = (api.submit(datasets=["scans"]) for _ in range(2))
    assert (birch.start(), cedar.start()) == ([], [first])
    assert cedar.orders[first]["datasets"] == {"scans": "/mnt/scans"}
    waiting = api.job(second)["placement"]
    assert (
        "lacks the data set scans" in str(waiting["candidates"]) + waiting["others"]
        and not waiting["suggestion"]
    )
    assert "birch lacks the data set scans" in refusal(api, datasets=["scans"], resources={"node": "birch"})
    api.put("/datasets/scans", paths={"cedar": "/mnt/scans", "*": "/nfs/scans"})
    plan()
    birch.start()
    assert birch.orders[second]["datasets"] == {"scans": "/nfs/scans"}


def test_an_image_needs_a_node_with_an_engine(api, host):
    host()
    assert "has Docker or Podman" in refusal(api, environment="image:busybox")
    cedar = host("cedar", [card()])
    cedar.facts["containers"] = "podman"
    cedar.sync()
    assert api.job(api.submit(environment="image:busybox"))["placement"]["nodes"] == ["cedar"]
    api.submit(environment="image:busybox", resources={"gpus": 1})
    cedar.facts |= {"containers_get_cards": False, "containers_problem": "It has no <CDI> file."}
    cedar.sync()
    assert "It has no &lt;CDI&gt; file." in api.page("/nodes/cedar")
    assert "engine that can pass cards" in refusal(api, environment="image:busybox", resources={"gpus": 1})
    assert api.job(api.submit(environment="image:busybox"))["placement"]["nodes"] == ["cedar"]


@pytest.mark.parametrize(
    ("job", "said"),
    [
        ({"datasets": ["scans"]}, "datasets: there is no data set scans"),
        ({"command": "ls {data.Scans}", "datasets": ["scans"]}, "datasets: {data.Scans} would not be filled"),
        ({"environment": "torch"}, "environment: 'torch' could be several things"),
        ({"environment": "requirements.txt"}, "code: is needed"),
        ({"environment": "image:--privileged"}, "environment.image: is no image name"),
        ({"notify": ["slack"]}, "notify: there is no destination slack"),
        ({"max_parallel": 2}, "max_parallel: is for a sweep"),
    ],
)
def test_what_is_not_there_is_refused_at_submit(api, host, job, said):
    host()
    assert refusal(api, **job).startswith(said)


def test_a_requirements_file_must_be_in_the_code(api, host):
    host()
    code = api.upload(tar_of({"./requirements.txt": "six"}))
    assert api.submit(code=code, environment="requirements.txt")
    assert "the code has no dev.txt" in refusal(api, code=code, environment="dev.txt")
