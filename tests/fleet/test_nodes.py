"""Enrolling, discovering, operating and watching nodes."""

import time
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.cluster import alerts
from fleet.cluster.node_cache import load_fleet
from fleet.inventory import history
from fleet.inventory.models import Gpu, Node, Sample
from fleet.lifecycle import node_quarantine
from gpufleet import wire
from tests.fleet.standins import card, plan

DECLARED = "name,cpus,ram_mb,gpus,gpu_type,vram_mb,labels,slots,usable_share,speed\n"
DECLARED += "birch,8,65536,2,rtx-4090,24564,room=lab2,3,0.5,1.7\n"


def declare(api):
    assert api.client.post("/api/v1/nodes/import", DECLARED, "text/csv").status_code == 200


def concerns():
    return " | ".join(concern.what for concern in alerts.concerns(load_fleet()))


def test_a_join_token_is_single_use_but_a_lost_reply_may_be_asked_for_again(api, host):
    node, token = host(), api.post("/join-tokens").json()["token"]
    node.name, node.credential = "cedar", "c" * 40
    node.enrol(token)
    node.enrol(token)
    body = {"protocol": wire.PROTOCOL, "name": "elm", "credential": "e" * 40}
    assert node.call("/enrol", body, token).status_code == 401


def test_a_name_that_has_enrolled_is_not_given_away(api, host):
    body = {"protocol": wire.PROTOCOL, "name": "BIRCH", "credential": "e" * 40}
    response = host().call("/enrol", body, api.post("/join-tokens").json()["token"])
    assert (response.status_code, "--name" in response.json()["detail"]) == (409, True)


def test_a_declared_node_shows_its_declared_hardware_with_unknown_use(api):
    declare(api)
    node = api.node("birch")
    assert (node["state"], node["ram_total_mb"], node["ram_available_mb"]) == ("offline", 65536, None)
    assert [(gpu["vram_total_mb"], gpu["vram_used_mb"]) for gpu in node["gpus"]] == [(24564, None)] * 2


def test_a_worker_takes_over_its_imported_row_and_keeps_what_the_admin_set(api, host):
    declare(api)
    host(cards=[card(0), card(1)]).sync()
    node = api.node("birch")
    assert (Node.objects.count(), node["state"], node["differences"]) == (1, "online", [])
    assert (node["labels"], node["slots"]) == ({"room": "lab2"}, 3)
    found = [(gpu["uuid"], gpu["vram_usable_mb"], gpu["speed"]) for gpu in node["gpus"]]
    assert found == [("GPU-birch-0", 12282, 1.7), ("GPU-birch-1", 12282, 1.7)]


def test_a_difference_between_declared_and_found_hardware_is_shown(api, host):
    declare(api)
    host(cards=[card()], ram_total_mb=32768)
    assert api.node("birch")["differences"] == [
        "64 GiB of RAM declared, 32 GiB found",
        "2 x rtx-4090 declared, 1 x rtx-4090 found",
    ]
    assert "Not as declared" in api.page("/nodes/birch")


def test_cards_are_tracked_by_uuid_when_their_indices_change(api, host):
    node = host(cards=[card(0, uuid="GPU-slow", name="rtx-3080"), card(1, uuid="GPU-fast")])
    api.post("/nodes/birch/cordon", {"gpu": 0, "reason": "noisy fan"})
    node.cards = [card(0, uuid="GPU-fast"), card(1, uuid="GPU-slow", name="rtx-3080")]
    node.sync()
    assert [(gpu["uuid"], gpu["cordoned"]) for gpu in api.node("birch")["gpus"]] == [
        ("GPU-fast", False),
        ("GPU-slow", True),
    ]


def test_a_lost_card_is_unhealthy_and_the_others_take_jobs(api, host):
    node = host(cards=[card(0), card(1)])
    node.cards[0] = {"uuid": "", "index": 0, "problem": "it has fallen off the bus"}
    node.sync()
    gpus = api.node("birch")["gpus"]
    assert [(gpu["uuid"], gpu["healthy"]) for gpu in gpus] == [("GPU-birch-0", False), ("GPU-birch-1", True)]
    assert api.job(api.submit(resources={"gpus": 1}))["attempts"][0]["gpus"][0]["index"] == 1
    assert "Card 0 is unhealthy: it has fallen off the bus" in concerns()


def test_a_driver_mismatch_makes_the_node_unhealthy_and_its_jobs_stay(api, host):
    node, job = host(cards=[card()]), api.submit(resources={"gpus": 1})
    node.start()
    node.reading = {"cards": None, "problem": "The driver and its library differ in version."}
    assert node.told_to_stop(job) is None
    assert (api.node("birch")["state"], len(api.node("birch")["gpus"])) == ("unhealthy", 1)
    assert api.job(api.submit())["state"] == "queued"


def test_a_cordon_keeps_new_jobs_off_with_its_reason_until_it_is_lifted(api, host):
    host(cards=[card()])
    assert api.post("/nodes/birch/cordon").status_code == 422
    api.post("/nodes/birch/cordon", {"gpu": 0, "reason": "noisy fan"})
    on_card, on_cpu = api.submit(resources={"gpus": 1}), api.submit()
    assert "noisy fan" in api.job(on_card)["placement"]["summary"]
    assert api.job(on_cpu)["state"] == "running"
    api.post("/nodes/birch/uncordon", {"gpu": 0})
    plan()
    assert api.job(on_card)["state"] == "running"


def test_a_revoked_credential_is_refused(api, host):
    node = host()
    api.post("/nodes/birch/revoke")
    assert node.send().status_code == 401


def test_retiring_keeps_history(api, host):
    node, job = host(), api.submit()
    node.start()
    assert api.post("/nodes/birch/retire").status_code == 409
    node.end(job, log=b"kept")
    api.post("/nodes/birch/retire")
    assert api.get("/nodes").json()["items"] == []
    assert api.job(job)["attempts"][0]["nodes"] == ["birch"]
    assert b"".join(api.get(f"/jobs/{job}/logs")) == b"kept"
    assert "Retired" in api.page("/nodes/birch")


def test_an_admin_adds_and_labels_a_node_in_the_admin(api):
    form = {"name": "elm", "labels": "room=attic; owner=ann", "slots": 2}
    for prefix, count in (("gpus", 2), ("gpus-2", 0)):
        form |= {f"{prefix}-TOTAL_FORMS": count, f"{prefix}-INITIAL_FORMS": 0}
    for row in range(2):
        form |= {f"gpus-{row}-index": 0, f"gpus-{row}-type": "h100", f"gpus-{row}-vram_total_mb": 81559}
    assert api.browser.post("/admin/inventory/node/add/", form).status_code == 302
    node = api.node("elm")
    assert node["labels"] == {"room": "attic", "owner": "ann"}
    assert [gpu["index"] for gpu in node["gpus"]] == [0, 1]


def test_the_add_a_node_page_gives_one_command_to_paste(api):
    page = api.browser.post("/add-node").content.decode()
    assert "gpufleet worker --server http://testserver --token gfj_" in page


def test_what_needs_attention_is_listed(api, host):
    assert concerns() == ""
    foreign = {"pid": 7, "vram_mb": 9000, "user": "ann", "command": "vllm"}
    busy = host(cards=[card(0, utilization_pct=0), card(1, used_mb=9000, processes=[foreign]), card(2)])
    api.post("/nodes/birch/cordon", {"gpu": 2, "reason": "test"})
    api.submit(resources={"gpus": 1})
    busy.cards.pop()
    busy.start()
    Gpu.objects.exclude(idle_since=None).update(idle_since=timezone.now() - timedelta(hours=1))
    host("full", disk_free_mb=10)
    host("silent")
    Node.objects.filter(name="silent").update(online=False)
    for words in (
        "Card 2 is lost",
        "Offline for",
        "disk is full",
        "has been idle for",
        "by vllm (pid 7, ann)",
    ):
        assert words in concerns()
        assert words in api.page("/")
    assert api.node("full")["state"] == "cordoned"


def test_readings_are_averaged_rolled_up_and_expired(host):
    host()
    history._open.clear()
    node, now_s = Node.objects.get(), time.time() // 3600 * 3600
    for second in range(0, 3600, 5):
        history.add(node.pk, wire.HostReading(cpus=8, cpu_pct=second % 10, cards=[]), now_s - 3600 + second)
    history.flush(now_s)
    history.roll_up(now_s + 60)
    counts = {period: Sample.objects.filter(period_s=period).count() for period in history.TIERS_S}
    assert counts == {10: 360, 300: 12, 3600: 1}
    assert history.read(node, 90 * 86400) == (3600, [(now_s - 3600, {"cpu": 2.5})])
    history.roll_up(now_s + 10 * 86400)
    assert list(Sample.objects.values_list("period_s", flat=True)) == [3600]


@pytest.mark.parametrize("sweep_is_broken", [False, True])
def test_a_node_that_alone_fails_every_job_is_quarantined_and_a_broken_sweep_blames_none(
    api, host, sweep_is_broken
):
    good, bad = host("good", cpus=4), host("bad", cpus=4)
    for seed in range(8):
        api.submit(f"python train.py --seed {seed}")
    victims = bad.start()
    for job in victims:
        bad.end(job, "exit_code", took_s=2)
    for job in good.start():
        good.end(job, "exit_code" if sweep_is_broken else "completed", took_s=2)
    node_quarantine.review()
    plan()
    assert api.node("good")["state"] == "online"
    assert api.node("bad")["state"] == ("online" if sweep_is_broken else "unhealthy")
    assert sorted(good.start()) == ([] if sweep_is_broken else sorted(victims))


def test_the_retries_of_one_broken_job_quarantine_nothing(api, host):
    good, other = host("good", cpus=2), host("other", cpus=1)
    api.post("/nodes/other/cordon", {"reason": "not yet"})
    sound = [api.submit("python train.py") for _ in range(2)]
    api.post("/nodes/other/uncordon")
    broken = api.submit("python train.py", retries=2)
    for _ in range(3):
        assert other.start() == [broken]
        other.end(broken, "exit_code", took_s=2)
    assert sorted(good.start()) == sound
    for job in sound:
        good.end(job)
    node_quarantine.review()
    assert (api.node("other")["state"], api.job(broken)["state"]) == ("online", "failed")
