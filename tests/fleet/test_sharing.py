"""Adapter jobs: their memory estimates, and their sharing of a base model."""

import json

import pytest

from fleet.inventory.models import Node
from fleet.jobs.models import Project
from tests.fleet.standins import card, plan
from tests.fleet.test_adapters import SOUND

ANSWER = {"weights_mb": 6000, "adapter_mb": 150, "activations_mb": 2950, "download_mb": 6000}
ALONE_MB = 11000


def job_file(adapter=(), **job):
    return {
        "kind": "adapter",
        "adapter": {"base_model": "lab/base", "dataset": "/data", **dict(adapter)},
        **job,
    }


def submit(api, adapter=(), **job):
    return api.submit(None, **job_file(adapter, **job))


def sweep(api, count=4, adapter=(), **job):
    answer = api.post("/sweeps", job_file(adapter, sweep={"seed": list(range(count))}, **job))
    assert answer.status_code == 201, answer.json()
    plan()
    return answer.json()["job_ids"]


def succeed(node, job, metrics=b"", **summary):
    node.put(job, "adapter_config.json", b'{"r": 2}')
    node.put(job, "adapter_model.safetensors", SOUND)
    node.put(job, "training.json", json.dumps(summary).encode())
    node.end(job, metrics=metrics)


def base_launches(node):
    return [key for key in node.orders if str(key).startswith("base launch")]


def reserved_mb(api):
    return api.node("birch")["gpus"][0]["vram_reserved_mb"]


@pytest.fixture
def node(host):
    return host(cards=[card()])


def test_a_job_without_resources_waits_for_its_estimate_which_then_serves_others_alike(api, node):
    first = submit(api)
    assert "estimating its memory" in api.job(first)["placement"]["summary"]
    [question] = node.answer(**ANSWER)
    assert (question["device"], question["precision"], question["batch_size"]) == ("cuda", "bf16", 4)
    assert (node.start(), reserved_mb(api)) == ([first], ALONE_MB)
    assert api.job(first)["memory"]["activations_mb"] == 2950
    assert "Activations" in api.page(f"/jobs/{first}")
    assert api.job(submit(api, {"lr": 1}))["memory"]["total_mb"] == ALONE_MB
    assert node.answer() == []


def test_a_measured_peak_corrects_the_estimate_for_the_same_data(api, node):
    job = submit(api)
    node.answer(**ANSWER)
    node.start()
    succeed(node, job, device="cuda", peak_memory_mb=8000)
    assert api.job(submit(api))["memory"]["total_mb"] == pytest.approx(8800, abs=1)
    assert api.job(submit(api, {"dataset": "/other"}))["memory"]["total_mb"] == ALONE_MB


def test_a_batch_too_large_for_any_card_goes_through_in_parts_and_a_model_too_large_is_refused(api, node):
    in_parts = submit(api)
    node.answer(**ANSWER | {"activations_mb": 30000})
    assert node.start() == [in_parts]
    assert "in parts" in "".join(api.events(in_parts))

    too_large = submit(api, {"base_model": "lab/huge"})
    node.answer(weights_mb=60000)
    assert api.job(too_large)["state"] == "failed" and "quantize: 4bit" in api.job(too_large)["detail"]
    assert api.post("/jobs", job_file({"base_model": "lab/huge"})).status_code == 422


@pytest.mark.parametrize(("weights_mb", "fate"), [(6000, "queued"), (90000, "failed")])
def test_a_job_on_two_cards_preempts_only_once_its_estimate_shows_that_it_fits(api, host, weights_mb, fate):
    node = host(cards=[card(0), card(1)])
    victim = api.submit(resources={"gpus": 2}, preemptible=True, priority=10)
    node.start()
    job = submit(api, resources={"gpus": 2, "vram": "auto"}, priority=90)
    assert "estimating its memory" in api.job(job)["placement"]["summary"]
    assert node.told_to_stop(victim) is None
    node.answer(**ANSWER | {"weights_mb": weights_mb})
    assert api.job(job)["state"] == fate
    assert node.told_to_stop(victim) == ("preempted" if fate == "queued" else None)


def test_no_room_is_kept_for_a_job_that_names_its_cards_until_its_estimate_has_come(api, host):
    node = host(cards=[card(0), card(1)])
    api.submit(resources={"gpus": 1})
    job = submit(api, {"shard": False}, resources={"gpus": 2}, priority=90)
    assert "until its memory has been estimated" in api.job(job)["placement"]["summary"]
    before = api.submit(resources={"vram": "1GiB"})
    node.answer(**ANSWER)
    after = api.submit(resources={"vram": "1GiB"})
    assert [api.job(one)["state"] for one in (before, after)] == ["running", "queued"]
    assert "Room is reserved for it" in api.job(job)["placement"]["summary"]


def test_a_job_that_no_node_is_open_to_is_told_so_and_not_that_it_is_being_estimated(host, person):
    host(cards=[card()], isolates=False)
    ann = person("ann")
    assert "takes only admins' jobs" in ann.job(submit(ann))["placement"]["summary"]


def test_without_an_estimate_a_job_takes_a_whole_card(api, node):
    job = submit(api)
    node.answer(error="This model can't be traced.")
    assert node.start() == [job]
    assert api.job(job)["attempts"][0]["gpus"][0]["whole"]


def test_a_card_without_bf16_is_not_given_a_job_that_was_sized_for_it(api, host):
    node = host(
        cards=[card(name="Tesla V100-SXM2-32GB", total_mb=32768, has_bf16=False), card(1, name="NVIDIA L4")]
    )
    job = submit(api)
    node.answer(**ANSWER)
    assert api.job(job)["attempts"][0]["gpus"][0]["type"] == "NVIDIA L4"


def test_cards_without_bf16_are_offered_fp16_which_opens_them_to_a_job(api, host):
    node = host(cards=[card(name="Tesla V100-SXM2-32GB", total_mb=32768, has_bf16=False)])
    job = submit(api)
    assert node.answer(**ANSWER)[0]["precision"] == "fp32"
    assert "precision: fp16 needs about half" in api.page(f"/jobs/{job}")
    host("elm", cards=[card(name="NVIDIA L4")])
    job = submit(api, {"precision": "fp16"}, resources={"vram": "auto", "node": "birch"})
    assert node.answer(**ANSWER)[0]["in_fp16"]
    assert "in fp16" in api.job(job)["memory"]["basis"]
    assert api.job(job)["attempts"][0]["gpus"][0]["type"] == "Tesla V100-SXM2-32GB"


def test_whole_cards_must_hold_the_weights(api, host):
    node = host(cards=[card(name="NVIDIA T400", total_mb=4096), *(card(n, name="NVIDIA L4") for n in (1, 2))])
    submit(api)
    node.answer(**ANSWER)
    job = submit(api, resources={"gpus": 1})
    [given] = api.job(job)["attempts"][0]["gpus"]
    assert (given["type"], given["whole"]) == ("NVIDIA L4", True)


def test_a_job_whose_whole_cards_could_never_hold_it_fails_and_preempts_nobody(api, host):
    node = host(cards=[card(0), card(1)])
    victim = api.submit(resources={"gpus": 2}, preemptible=True)
    node.start()
    job = submit(api, resources={"gpus": 2}, priority=90)
    node.answer(**ANSWER | {"weights_mb": 900_000})
    assert (api.job(job)["state"], node.told_to_stop(victim)) == ("failed", None)
    assert "quantize: 4bit" in api.page(f"/jobs/{job}")


@pytest.mark.parametrize(
    ("schedule", "wanted_mb"),
    [("round_robin", ALONE_MB + 600), ("fused", ALONE_MB + 600 + 8850), ("auto", ALONE_MB + 600 + 8850)],
)
def test_a_sweep_is_charged_the_base_once(api, node, schedule, wanted_mb):
    jobs = sweep(api, 4, {"schedule": schedule})
    assert len(node.answer(**ANSWER)) == 1
    assert (sorted(node.start()), len(base_launches(node)), reserved_mb(api)) == (jobs, 1, wanted_mb)
    assert api.job(jobs[0])["attempts"][0]["shared_with"] == jobs[1:]
    assert "4 adapters" in api.page("/")


def test_room_to_fuse_is_not_taken_from_a_job_that_waits(api, node):
    api.submit(resources={"vram": "2GiB"})
    sweep(api)
    api.submit(resources={"gpus": 1}, priority=0)
    node.answer(**ANSWER)
    assert reserved_mb(api) == 2048 + ALONE_MB + 600


def test_jobs_queued_apart_share_and_all_have_a_reason_and_an_eta(api, node):
    for _ in range(2):
        blocker = api.submit(resources={"gpus": 1})
        node.start()
        node.end(blocker)
    blocker = api.submit(resources={"gpus": 1})
    jobs = [submit(api, {"rank": rank}, resources={"vram": "12GiB"}) for rank in (4, 8)]
    node.answer(**ANSWER)
    for job in map(api.job, jobs):
        assert job["placement"]["summary"].startswith("Waiting for") and job["eta"]["start_p50_s"]
    node.start()
    node.end(blocker)
    assert (sorted(node.start()), len(base_launches(node))) == (jobs, 1)


@pytest.mark.parametrize(
    "other",
    [{"adapter": {"base_model": "lab/other"}}, {"adapter": {"share_base": False}}, {"env": {"A": "1"}}, {}],
)
def test_unlike_jobs_and_other_peoples_get_a_process_of_their_own(api, person, node, other):
    submit(api, resources={"cpus": 1})
    submit(api if other else person("ann"), resources={"cpus": 1}, **other)
    assert (len(node.start()), len(base_launches(node))) == (2, 2)


def test_a_latecomer_joins_a_running_base_unless_another_job_is_waiting(api, node):
    first = submit(api)
    node.answer(**ANSWER)
    node.start()
    late = submit(api)
    assert (node.start(), len(base_launches(node)), reserved_mb(api)) == ([late], 1, ALONE_MB)
    assert f"Joined job {first}" in api.job(late)["placement"]["summary"]
    api.submit(resources={"gpus": 1})
    submit(api)
    assert node.start() == []


@pytest.mark.parametrize("limit", ["slots", "quota"])
def test_each_adapter_counts_as_a_job_against_limits(api, node, limit):
    Node.objects.update(slots=2) if limit == "slots" else Project.objects.create(name="default", max_jobs=2)
    jobs = sweep(api, 3, resources={"cpus": 1})
    assert sorted(node.start()) == jobs[:2]
    succeed(node, jobs[0])
    assert (node.start(), len(base_launches(node))) == (jobs[2:], 1)


def test_the_base_stays_until_its_last_job_has_gone_and_its_card_until_it_has(api, node):
    jobs = sweep(api, 3, resources={"gpus": 1})
    node.answer(**ANSWER)
    node.start()
    [base_launch] = base_launches(node)
    api.post(f"/jobs/{jobs[0]}/cancel")
    assert [node.told_to_stop(key) for key in (*jobs, base_launch)] == ["cancelled", None, None, None]
    node.end(jobs[0], "cancelled")
    node.end(jobs[1], "exit_code")
    assert node.told_to_stop(base_launch) is None
    succeed(node, jobs[2])
    assert [api.job(job)["state"] for job in jobs] == ["cancelled", "failed", "succeeded"]
    waiting = api.submit(resources={"gpus": 1})
    assert node.told_to_stop(base_launch) and node.start() == []
    node.end(base_launch)
    assert node.start() == [waiting]


@pytest.mark.parametrize("resources", [None, {"gpus": 1}])
def test_a_sweep_is_split_to_fit_the_cards_that_are_in_service(api, host, node, resources):
    host("big", cards=[card(total_mb=81920)])
    api.post("/nodes/big/cordon", {"reason": "fans"})
    sweep(api, 8, resources=resources)
    node.answer(**ANSWER | {"adapter_mb": 3000})
    assert len(node.start()) == 3


def test_a_retry_does_not_go_back_to_the_process_that_it_failed_in(api, node):
    jobs = sweep(api, 2, resources={"cpus": 1}, retries=1)
    node.start()
    node.end(jobs[0], "host_out_of_memory")
    assert (node.start(), len(base_launches(node))) == (jobs[:1], 2)


def test_when_the_base_dies_each_job_gets_its_reason(api, node):
    jobs = sweep(api, 2, resources={"cpus": 1})
    node.start()
    node.end(base_launches(node)[0], "host_out_of_memory", detail="Too much.")
    for job in jobs:
        node.end(job, node.told_to_stop(job))
        assert (api.job(job)["reason"], api.job(job)["detail"]) == ("host_out_of_memory", "Too much.")


def test_preempting_a_base_preempts_all_its_jobs(api, node):
    jobs = sweep(api, 3, resources={"gpus": 1}, preemptible=True)
    node.answer(**ANSWER)
    node.start()
    api.submit(resources={"gpus": 1}, priority=90)
    assert [node.told_to_stop(job) for job in jobs] == ["preempted"] * 3


def test_the_leaderboard_ranks_by_validation_loss_and_peer_losses_hear_of_each_other(api, person, node):
    jobs = sweep(api, 3, resources={"cpus": 1}, early_stopping=True)
    node.start()
    node.report(jobs[2], metrics=b'{"step": 2, "val_loss": 1.0, "rung": 0}\n{"step": 3, "loss": 9}\n')
    succeed(node, jobs[1], b'{"step": 2, "val_loss": 2.0, "rung": 0}\n', stopped_early=True, steps=2)
    path = f"/sweeps/{api.job(jobs[0])['sweep_id']}"
    shown = api.get(path).json()
    assert [(one["job_id"], one["reason"]) for one in shown["leaderboard"]] == [
        (jobs[2], None),
        (jobs[1], "stopped_early"),
        (jobs[0], None),
    ]
    assert node.wanted[node.launches[jobs[0]]]["rivals"] == {"0": {str(jobs[1]): 2.0, str(jobs[2]): 1.0}}
    assert "seed=2" in api.page(path)
    curves = f"/curves?jobs={jobs[2]}"
    assert json.loads(api.page(curves))["series"]["val_loss"] == {str(jobs[2]): [[2, 1.0]]}
    ann = person("ann")
    assert (ann.get(path).json()["leaderboard"], json.loads(ann.page(curves))["series"]) == ([], {})
    assert ann.post(f"{path}/cancel").status_code == 403


def test_a_sweep_is_stored_whole_or_not_at_all_and_once_for_its_key(api, node):
    bad = job_file(sweep={"resources.vram": ["1GiB", "900GiB"]})
    assert api.post("/sweeps", bad).status_code == 422
    assert "POST /api/v1/sweeps" in api.post("/jobs", bad).json()["detail"]
    assert api.get("/jobs").json()["items"] == []
    sent = [
        api.post("/sweeps", job_file(sweep={"lr": [1, 2]}), headers={"Idempotency-Key": "k"}) for _ in "12"
    ]
    assert sent[0].json()["job_ids"] == sent[1].json()["job_ids"]
    assert api.post(f"/sweeps/{sent[0].json()['id']}/cancel").json()["counts"] == {"cancelled": 2}


@pytest.mark.parametrize(("cards", "gpus"), [([], 0), ([card()], 1)])
def test_a_job_sent_before_any_node_has_reported_is_sized_for_what_comes(api, host, cards, gpus):
    Node.objects.create(name="birch")
    job = submit(api)
    node = host(cards=cards, cpus=2)
    for _ in range(2):
        node.answer(**ANSWER)
    assert len(api.job(job)["attempts"][0]["gpus"]) == gpus
