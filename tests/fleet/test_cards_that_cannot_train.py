"""Keeping the trainer's jobs off the cards on which torch fails, and saying why."""

from tests.fleet.standins import card, plan
from tests.fleet.test_sharing import ANSWER, job_file

WHY = "torch 2.13.0 fails there: no kernel image"
REMEDY = "Install the torch that fits: uv pip install torch"
DDP = {"command": None, "kind": "ddp", "ddp": {"entry": "digits:build", "steps": 5}, "resources": {"gpus": 1}}


def report(node, **training):
    node.facts |= {"training": training, "can_train": not training.get("problem")}
    node.sync()
    plan()


def cards_of(node, job):
    return [share["uuid"] for share in node.orders[job]["cards"]]


def test_a_failing_card_takes_other_jobs_and_its_neighbour_the_training(api, host):
    node = host(cards=[card(0), card(1)])
    report(node, torch="2.13.0", cards={"GPU-birch-0": WHY}, remedy=REMEDY)
    first, second, plain = api.submit(**DDP), api.submit(**DDP), api.submit(resources={"gpus": 1})
    assert sorted(node.start()) == [first, plain]
    assert (cards_of(node, first), cards_of(node, plain)) == (["GPU-birch-1"], ["GPU-birch-0"])
    node.end(plain)
    assert (node.start(), api.job(second)["state"]) == ([], "queued")

    shown = api.node("birch")
    assert [gpu["training_problem"] for gpu in shown["gpus"]] == [WHY, ""]
    assert shown["training_remedy"] == REMEDY
    assert WHY in api.page("/nodes/birch") and REMEDY in api.page("/nodes/birch")


def test_a_job_waits_with_the_cause_until_the_install_is_mended(api, host):
    node = host(cards=[card()])
    report(node, untried=["GPU-birch-0"])
    job = api.submit(**DDP)
    assert "torch has yet to be tried there" in api.job(job)["placement"]["summary"]
    report(node, cards={"GPU-birch-0": WHY}, remedy=REMEDY)
    assert f"can't run the trainer: {WHY}" in api.job(job)["placement"]["summary"]
    assert "on birch, can't train" in str(api.get("/alerts").json())
    assert node.start() == []
    report(node, torch="2.13.0")
    assert node.start() == [job]


def test_a_fine_tune_is_sized_for_the_cards_that_can_train(api, host):
    node = host(cards=[card(0, 32768, name="Tesla V100"), card(1, 11264, name="NVIDIA GeForce RTX 2080 Ti")])
    report(node, cards={"GPU-birch-0": WHY})
    job = api.submit(None, **job_file())
    [asked] = node.send().json()["inquiries"]
    node.send(answers={asked["id"]: ANSWER | {"activations_mb": 5000}})
    plan()
    assert node.start() == [job]
    assert {share["uuid"] for order in node.orders.values() for share in order["cards"]} == {"GPU-birch-1"}

    report(node, cards={"GPU-birch-0": WHY, "GPU-birch-1": WHY})
    later = api.submit(None, **job_file(priority=1))
    assert WHY in api.job(later)["placement"]["summary"]
    assert node.start() == []


def test_a_refusal_says_why_the_node_has_no_trainer(api, host):
    report(host(cards=[card()]), problem="torch can't be imported: libcudnn.so.9 is missing")
    assert "On birch, torch can't be imported: libcudnn.so.9" in api.post("/jobs", DDP).json()["detail"]


def test_a_card_that_the_worker_stops_offering_is_not_lost(api, host):
    node = host(cards=[card(0), card(1)])
    node.cards, node.reading = [card(1)], {"withheld": ["GPU-birch-0"]}
    node.sync()
    assert [(gpu["index"], gpu["healthy"]) for gpu in api.node("birch")["gpus"]] == [(1, True)]


def test_a_hold_names_its_card_as_the_worker_would(api, host):
    node = host(cards=[card(2, cuda_name="GPU-birch-2")])
    hold = api.submit(None, kind="hold", resources={"gpus": 1}, time_limit="1h")
    node.start()
    assert api.job(hold)["hold"]["variables"]["CUDA_VISIBLE_DEVICES"] == "GPU-birch-2"


def test_what_the_driver_keeps_is_never_shared_out(api, host):
    host(cards=[card(vram_driver_mb=564)])
    api.send("PATCH", "/nodes/birch", {"usable_share": 1})
    assert api.node("birch")["gpus"][0]["vram_usable_mb"] == 24000
