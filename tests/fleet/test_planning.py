"""The scheduler as the control plane feeds it: readings, ledger, history and quotas."""

import time
from types import SimpleNamespace

import pytest

from fleet.jobs.models import Event, Project
from fleet.planning import gpu_speeds
from tests.fleet.standins import card, plan

GIB = 1024


def held(vram_mb, launch=None, pid=4242):
    return {"pid": pid, "vram_mb": vram_mb, "user": "ann", "command": "vllm", "launch": launch}


def test_a_card_held_by_a_hand_started_server_makes_the_job_wait_naming_the_holder(api, host):
    node = host(cards=[card(total_mb=80 * GIB, used_mb=79 * GIB, processes=[held(79 * GIB)])])
    job = api.submit(resources={"vram": "20GiB"})
    assert "vllm (pid 4242, ann)" in api.job(job)["placement"]["summary"]
    node.cards = [card(total_mb=80 * GIB, used_mb=40 * GIB, processes=[held(40 * GIB)])]
    node.sync()
    plan()
    assert api.job(job)["state"] == "running"


def test_a_reservation_stays_taken_while_its_job_has_loaded_nothing(api, host):
    host(cards=[card()])
    states = [api.job(api.submit(resources={"vram": "8GiB"}))["state"] for _ in range(3)]
    assert states == ["running", "running", "queued"]
    assert "would start" in api.get("/jobs", limit=1).json()["items"][0]["placement"]["suggestion"]


def test_a_job_over_its_reservation_is_charged_what_it_uses(api, host):
    node, job = host(cards=[card()]), api.submit(resources={"vram": "4GiB"})
    node.start()
    node.cards = [card(used_mb=15 * GIB, processes=[held(15 * GIB, node.launches[job])])]
    node.sync()
    assert api.job(api.submit(resources={"vram": "8GiB"}))["state"] == "queued"
    assert api.node("birch")["gpus"][0]["processes"][0]["job_id"] == job


def test_where_use_cant_be_attributed_our_job_is_not_also_counted_as_foreign(api, host):
    node = host(cards=[card()])
    api.submit(resources={"vram": "10GiB"})
    node.start()
    node.cards = [card(used_mb=10 * GIB, attributed=False, processes=[held(10 * GIB, pid=None)])]
    node.sync()
    assert api.node("birch")["gpus"][0]["vram_foreign_mb"] == 0
    assert api.job(api.submit(resources={"vram": "10GiB"}))["state"] == "running"


@pytest.mark.parametrize("total_mb", [24564, 23028])
def test_a_request_of_the_cards_nominal_size_takes_the_whole_card_and_says_so(api, host, total_mb):
    host(cards=[card(total_mb=total_mb)])
    job = api.job(api.submit(resources={"vram": "24GB"}))
    assert job["attempts"][0]["gpus"][0]["whole"]
    assert "whole" in job["placement"]["summary"]


def test_unified_memory_gives_no_more_than_its_usable_share_and_ram_draws_on_it_too(api, host):
    orin = card(name="Orin", total_mb=8 * GIB, unified=True)
    host(cards=[orin], ram_total_mb=8 * GIB, ram_available_mb=8 * GIB)
    assert api.post("/jobs", {"command": "x", "resources": {"vram": "6GiB"}}).status_code == 422
    api.submit(resources={"ram": "5GiB"})
    assert api.job(api.submit(resources={"vram": "4GiB"}))["state"] == "queued"


def test_a_node_whose_ram_is_unknown_takes_nothing_and_says_why(api, host):
    host(ram_available_mb=None, problem="Its available RAM is unknown: memory.max holds '48G'.")
    assert "48G" in api.job(api.submit())["placement"]["summary"]
    assert api.node("birch")["ram_available_mb"] is None


def test_the_faster_card_wins_and_an_admin_can_say_which_that_is(api, host):
    node = host(cards=[card(0, name="NVIDIA GeForce RTX 3090"), card(1)])
    job = api.submit(resources={"gpus": 1})
    placement = api.job(job)["placement"]
    assert [(one["gpu"], one["fits"]) for one in placement["candidates"]] == [(1, True), (0, True)]
    node.start()
    node.end(job)
    api.browser.post("/admin/inventory/cardspeed/add/", {"type": "rtx-3090", "speed": 3})
    assert api.job(api.submit(resources={"gpus": 1}))["attempts"][0]["gpus"][0]["index"] == 0


def test_a_project_at_its_quota_waits_and_others_pass(api, host):
    host(cards=[card(0), card(1)])
    Project.objects.create(name="small", max_gpus=1)
    _, waiting, other = (
        api.submit(project=name, resources={"gpus": 1}) for name in ("small", "small", "big")
    )
    assert "quota" in api.job(waiting)["placement"]["summary"]
    assert api.job(other)["state"] == "running"


def test_a_waiting_jobs_reason_is_updated_in_place(api, host):
    node = host(cards=[card()])
    _, waiting = (api.submit(resources={"gpus": 1}) for _ in range(2))
    before = api.job(waiting)["placement"]["summary"]
    api.post("/nodes/birch/cordon", {"reason": "dusting"})
    for _ in range(5):
        node.sync()
        plan()
    assert "dusting" in api.job(waiting)["placement"]["summary"] != before
    assert Event.objects.filter(job=waiting).count() == 1


def test_a_preempted_job_is_requeued_at_no_cost_with_its_checkpoint(api, host):
    node = host(cards=[card()])
    victim = api.submit(resources={"gpus": 1}, preemptible=True)
    node.start()
    urgent = api.submit(resources={"gpus": 1}, priority=90)
    assert node.told_to_stop(victim) == "preempted"
    node.checkpoint(victim, {"state/model.pt": b"weights"})
    node.end(victim, "preempted", 143)
    assert node.start() == [urgent]
    node.end(urgent)
    assert node.start() == [victim]
    assert node.files_for(victim) == {"checkpoint/state/model.pt": b"weights"}


def test_history_gives_an_eta_and_a_queued_job_starts_when_the_running_one_should_end(api, host):
    node = host(cards=[card()])
    for _ in range(4):
        job = api.submit("python train.py", resources={"gpus": 1})
        node.start()
        node.end(job, took_s=3600)
    running, waiting = (api.job(api.submit("python train.py", resources={"gpus": 1})) for _ in range(2))
    assert running["eta"]["finish_p50_s"] == pytest.approx(3600, rel=0.1)
    assert waiting["eta"]["start_p50_s"] == pytest.approx(3600, rel=0.15)
    assert running["eta"]["basis"]
    assert "Run time" in api.page("/accuracy")
    assert f"#{waiting['id']}" in api.page("/timeline?span=6 h")


def test_a_bars_rate_is_the_mean_since_it_was_first_seen_so_that_pauses_count(api, host, monkeypatch):
    node, job = host(), api.submit()
    node.start()
    first = b"\r 10%|#   | 100/1000 [00:10<01:30, 10.0it/s]"
    monkeypatch.setattr("fleet.jobs.metrics.progress.time", SimpleNamespace(time=lambda: now_s))
    now_s = time.time() - 100
    node.report(job, log=first)
    now_s += 100
    node.report(job, log=b"\r 60%|##  | 600/1000 [01:50<00:40, 10.0it/s]", offset=len(first))
    plan()
    assert api.job(job)["eta"]["finish_p50_s"] == pytest.approx(80, abs=15)


def test_a_tqdm_bar_in_the_log_takes_over_the_eta(api, host):
    node, job = host(), api.submit()
    node.start()
    node.report(job, age_s=100, log=b"\r 25%|##   | 250/1000 [01:40<05:00,  2.50it/s]")
    plan()
    shown = api.job(job)
    assert shown["progress"] == {"step": 250, "total_steps": 1000}
    assert shown["eta"]["finish_p50_s"] == pytest.approx(300, rel=0.1)


def test_vram_auto_takes_a_whole_card_first_and_then_what_was_measured(api, host):
    node, job = host(cards=[card()]), api.submit("python a.py", resources={"vram": "auto"})
    node.start()
    assert node.orders[job]["cards"][0]["whole"]
    node.end(job, peak_vram_mb=5000, peak_ram_mb=700)
    [share] = api.job(api.submit("python a.py", resources={"vram": "auto"}))["attempts"][0]["gpus"]
    assert not share["whole"] and 5000 < share["vram_mb"] < 7500
    notes = api.post("/jobs/preview", {"command": "python a.py", "resources": {"gpus": 1}}).json()["notes"]
    assert "vram: " in notes[0] and "ram: " in notes[0]


def test_simulated_runs_teach_nothing_about_real_cards(api, host):
    node = host(cards=[card(simulated=True)])
    job = api.submit("python a.py", resources={"gpus": 1})
    node.start()
    node.end(job, took_s=5, peak_vram_mb=100)
    assert api.job(job)["attempts"][0]["simulated"]
    host("real", [card()])
    again = api.job(api.submit("python a.py", resources={"vram": "auto", "node": "real"}))
    assert again["eta"]["finish_p50_s"] is None
    assert again["attempts"][0]["gpus"][0]["whole"]


@pytest.mark.parametrize(
    ("reason", "grown"),
    [
        ("cuda_out_of_memory", lambda order: order["cards"][0]["vram_mb"]),
        ("host_out_of_memory", lambda order: order["ram_mb"]),
    ],
)
def test_after_running_out_of_memory_a_retry_asks_for_more(api, host, reason, grown):
    node, job = host(cards=[card()]), api.submit(resources={"vram": "4GiB", "ram": "4GiB"}, retries=1)
    node.start()
    node.end(job, reason)
    node.start()
    assert grown(node.orders[job]) > 4 * GIB


def test_runs_of_one_command_on_two_types_of_card_correct_their_speeds(api, host):
    node = host(cards=[card(0, name="NVIDIA GeForce RTX 3090"), card(1)])
    for card_type, took_s in [("rtx-3090", 100), ("rtx-4090", 300)] * 4:
        job = api.submit("python train.py", resources={"gpus": 1, "gpu_types": [card_type]})
        node.start()
        node.end(job, took_s=took_s)
    gpu_speeds.learn()
    older, newer = (gpu["speed"] for gpu in api.node("birch")["gpus"])
    assert 2 < older / newer < 3
