"""Pausing, reordering, retrying and rerunning; a sweep's cap; and holds."""

import time
from datetime import timedelta

from django.utils import timezone

from fleet.inventory.models import Gpu
from fleet.lifecycle import timeouts
from tests.fleet.standins import card, plan


def act(api, job, action, **body):
    answer = api.post(f"/jobs/{job}/{action}", body)
    plan()
    return answer.json()


def sweep_of(api, count, **job):
    answer = api.post("/sweeps", {"command": "run {n}", "sweep": {"n": list(range(count))}, **job}).json()
    plan()
    return answer["id"], answer["job_ids"]


def test_a_paused_job_is_passed_over_and_a_raised_one_goes_first(api, host):
    node = host(cpus=1)
    running, paused, plain, raised = (api.submit() for _ in range(4))
    assert "Only a queued job" in act(api, running, "pause")["detail"]
    act(api, paused, "pause")
    act(api, raised, "priority", priority=90)
    assert "paused" in api.job(paused)["placement"]["summary"]
    for job in (running, raised, plain):
        assert node.start() == [job]
        node.end(job)
    assert node.start() == []
    act(api, paused, "resume")
    assert node.start() == [paused]


def test_a_retry_keeps_the_checkpoint_and_brings_back_the_jobs_that_waited(api, host):
    node = host()
    parent = api.submit()
    child = api.submit(after=[parent])
    grandchild = api.submit(after=[child])
    node.start()
    node.checkpoint(parent, {"state": b"7"})
    node.end(parent, "exit_code")
    assert f"after job {parent}" in act(api, child, "retry")["detail"]
    act(api, parent, "retry")
    assert [api.job(job)["state"] for job in (parent, child, grandchild)] == ["running", "queued", "queued"]
    node.start()
    assert node.files_for(parent) == {"checkpoint/state": b"7"}
    node.put(parent, "model", b"1")
    node.end(parent)
    assert (node.start(), node.files_for(child)) == ([child], {f"inputs/{parent}/model": b"1"})
    assert "rerun" in act(api, parent, "retry")["detail"]


def test_a_rerun_is_a_new_job_with_the_changes(api, host):
    host(cards=[card()])
    old = api.submit("train", resources={"vram": "2GiB", "cpus": 2}, time_limit="1h")
    new = act(api, old, "rerun", changes={"resources.vram": "4GiB", "time_limit": None, "env.SEED": 2})
    assert new["spec"] == {
        "command": "train",
        "resources": {"gpus": 1, "vram": "4GiB", "cpus": 2},
        "env": {"SEED": "2"},
    }
    assert api.job(old)["spec"]["resources"]["vram"] == "2GiB"
    assert "command has no settings" in act(api, old, "rerun", changes={"command.x": 1})["detail"]


def test_a_capped_sweep_runs_that_many_has_one_eta_and_retries_only_its_failed(api, host):
    node = host()
    sweep, jobs = sweep_of(api, 6, max_parallel=2)
    assert sorted(node.start()) == jobs[:2]
    assert "2 jobs at a time" in api.job(jobs[2])["placement"]["summary"]
    node.end(jobs[0], took_s=100)
    assert node.start() == [jobs[2]]
    last_round = api.job(jobs[5])["eta"]
    assert last_round["start_p50_s"] > api.job(jobs[3])["eta"]["start_p50_s"] > 0
    assert abs(api.get(f"/sweeps/{sweep}").json()["eta"]["finish_p50_s"] - last_round["finish_p50_s"]) < 5
    node.end(jobs[1], "exit_code")
    api.post(f"/sweeps/{sweep}/retry")
    plan()
    assert api.get(f"/sweeps/{sweep}").json()["counts"] == {"succeeded": 1, "running": 2, "queued": 3}


def test_a_capped_sweep_gives_its_place_by_priority_to_a_job_that_can_start(api, host):
    node, _ = host(), host("cedar")
    api.post("/nodes/cedar/cordon", {"reason": "dust"})
    points = [{"resources.node": "cedar"}, {"priority": 10}, {"priority": 20}]
    jobs = api.post("/sweeps", {"command": "true", "sweep": points, "max_parallel": 1}).json()["job_ids"]
    plan()
    assert node.start() == [jobs[2]]


def test_a_retry_is_checked_like_a_submission(api, host, person):
    host(cards=[card()])
    hold = person("ann").submit(None, kind="hold", time_limit="20h")
    act(api, hold, "extend", by="7d")
    act(api, hold, "cancel")
    assert "24 h ahead at most" in act(api, hold, "retry")["detail"]


def test_a_hold_keeps_its_card_until_it_is_released_even_on_an_admins_node(api, host, person):
    node, ann = (
        host(cards=[card(0, name="NVIDIA GeForce GTX 1080 Ti"), card(1)], isolates=False),
        person("ann"),
    )
    job = ann.submit(None, kind="hold")
    node.start()
    assert ann.job(job)["hold"]["variables"]["CUDA_VISIBLE_DEVICES"] == "1"
    node.cards[1]["vram_used_mb"] = 20000
    node.sync()
    assert api.node("birch")["gpus"][1]["vram_foreign_mb"] == 0
    waiting = api.submit(resources={"gpus": 2})
    assert 14000 < api.job(waiting)["eta"]["start_p50_s"] <= 4 * 3600 + 1
    node.cards[1]["vram_used_mb"] = 0
    act(ann, job, "release")
    assert node.told_to_stop(job) == "released"
    node.end(job, "released", code=143)
    assert [ann.job(job)[key] for key in ("state", "reason", "exit_code")] == ["succeeded", "released", 0]
    assert api.job(waiting)["state"] == "running"


def test_a_hold_runs_nothing_of_its_owners(api, host):
    host(cards=[card()])
    for key, value in {"env": {"LD_PRELOAD": "/x.so"}, "workdir": "/", "command": "id"}.items():
        assert api.post("/jobs", {"kind": "hold", key: value}).json()["detail"].startswith(f"{key}: ")


def test_a_hold_expires_unless_it_is_extended_and_only_so_far(host, person):
    node, ann = host(cards=[card()]), person("ann")
    assert ann.post("/jobs", {"kind": "hold", "time_limit": "2d"}).status_code == 403
    job = ann.submit(None, kind="hold", time_limit="1h")
    node.start()
    assert "24 h ahead at most" in act(ann, job, "extend", by="2d")["detail"]
    act(ann, job, "extend", by="1h")
    for hours, stop in ((1.5, None), (2.1, "expired")):
        timeouts.TimeoutWatch().expire(timezone.now() + timedelta(hours=hours), time.monotonic())
        assert node.told_to_stop(job) == stop
    assert "is over" in act(ann, job, "extend", by="1h")["detail"]


def test_an_idle_hold_is_flagged_with_its_holder(api, host, person):
    node = host(cards=[card(utilization_pct=0)])
    job = person("ann").submit(None, kind="hold")
    node.start()
    assert api.job(job)["hold"]["idle_since"] is None
    Gpu.objects.update(idle_since=timezone.now() - timedelta(minutes=20))
    assert api.job(job)["hold"]["idle_since"]
    assert f"is held by ann (hold {job}) but has been idle for 20 min" in api.page("/")
    node.cards[0]["utilization_pct"] = 60
    node.sync()
    assert api.job(job)["hold"]["idle_since"] is None
