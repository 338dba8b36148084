"""What admins and owners set on nodes, through REST, the node's page and the Django admin."""

import pytest

from fleet.accounts.models import AuditEntry, User
from fleet.inventory.models import Gpu, Node
from tests.fleet.standins import card, plan

SET = {
    "host": "birch.test",
    "labels": {"room": "lab2"},
    "slots": 3,
    "trust_everyone": True,
    "owner": "ann",
    "hours": "19:00-08:00; Sat-Sun",
    "time_zone": "Europe/Berlin",
    "notes": "Loud.",
    "declared_cpus": 8,
    "declared_ram_mb": 65536,
}
BAD = {
    "notes": "x" * 5001,
    "hours": "whenever",
    "time_zone": "Mars/Olympus",
    "slots": 0,
    "declared_cpus": 10**6,
    "labels": "room",
    "host": "two\tparts",
}


def patch(who, name="birch", **body):
    return who.send("PATCH", f"/nodes/{name}", body)


def last_audit():
    return AuditEntry.objects.latest("pk").text


def in_the_admin(api, **fields):
    node = Node.objects.get()
    form = {"name": node.name, "notes": node.notes} | fields
    for prefix in ("gpus", "gpus-2"):
        form = {f"{prefix}-TOTAL_FORMS": 0, f"{prefix}-INITIAL_FORMS": 0} | form
    return api.browser.post(f"/admin/inventory/node/{node.pk}/change/", form)


def test_everything_is_set_shown_audited_and_cleared(api, host, person):
    host(cards=[card(0), card(1)])
    person("ann")
    before = api.node("birch")
    assert SET.items() <= patch(api, **SET).json().items()
    assert SET.items() <= api.get("/nodes").json()["items"][0].items()
    assert "job slots from none to 3" in last_audit() and "trust everyone from no to yes" in last_audit()
    assert "19:00-08:00; Sat-Sun" in api.page("/nodes/birch")
    assert patch(api, slots=5).json()["outcome"] == "birch: changed job slots from 3 to 5."
    assert (SET | {"slots": 5}).items() <= api.node("birch").items()
    patch(api, **dict.fromkeys(SET))
    assert api.node("birch") == before


def test_a_cards_share_and_speed_are_set_for_one_or_all_and_cleared(api, host):
    def cards(**body):
        return [(gpu["vram_usable_mb"], gpu["speed"]) for gpu in patch(api, **body).json()["gpus"]]

    host(cards=[card(0, 10000), card(1, 10000)])
    assert cards(usable_share="50%") == [(5000, 1), (5000, 1)]
    assert cards(gpu=1, speed=2, usable_share=None) == [(5000, 1), (8500, 2)]
    assert "card 1: usable share from 0.5 to none; speed from none to 2" in last_audit()
    assert "has no card 7" in patch(api, gpu=7, speed=2, slots=1).json()["detail"]
    assert patch(api, gpu=1, slots=1).status_code == 422
    assert api.node("birch")["slots"] is None


def test_declared_cards_are_replaced_and_cleared_but_take_no_other_cards_uuid(api, host):
    host(cards=[card()])
    Node.objects.create(name="elm")
    assert len(patch(api, "elm", gpus=[{"type": "t4", "vram_mb": "15GiB"}] * 2).json()["gpus"]) == 2
    assert "belongs to birch" in patch(api, "elm", gpus=[{"uuid": "GPU-birch-0"}]).json()["detail"]
    assert patch(api, "elm", gpus=None).json()["gpus"] == []


def test_single_labels_are_added_and_removed(api, host):
    host()
    patch(api, labels="room=lab2; floor=3")
    labels = patch(api, add_labels={"rack": "a;b"}, remove_labels=["floor"]).json()["labels"]
    assert labels == {"room": "lab2", "rack": "a;b"}
    assert "takes keys alone" in patch(api, remove_labels=["room=lab2"]).json()["detail"]


def test_trusting_everyone_starts_a_members_waiting_job(api, host, person):
    host(isolates=False)
    job = person("ann").submit()
    assert (api.job(job)["state"], api.node("birch")["open_to"]) == ("queued", [])
    patch(api, trust_everyone=True)
    plan()
    assert api.job(job)["state"] == "running"


@pytest.mark.parametrize(("name", "value"), BAD.items(), ids=list(BAD))
def test_a_bad_value_meets_the_same_guard_everywhere(api, host, name, value):
    host()
    before, key = api.node("birch"), name.removeprefix("declared_")
    [error] = patch(api, **{name: value}).json()["errors"]
    imported = api.post("/nodes/import", [{"name": "birch", key: value}]).json()
    assert error["field"] == key and error["message"] in imported["detail"]
    on_page = api.browser.post("/nodes/birch/operate", {"action": "set", key: value}, follow=True)
    assert error["message"].partition(", not")[0] in on_page.context["settings"].errors[key][0]
    assert on_page.context["settings"][key].value() == str(value)
    assert name in in_the_admin(api, **{name: value}).context["adminform"].form.errors
    assert api.node("birch") == before


def test_the_admin_audits_in_words_and_leaves_an_earlier_long_note_and_odd_labels_alone(api, host):
    host()
    Node.objects.update(notes="x" * 6000, labels={"rack": "a;b"})
    assert in_the_admin(api, slots=2, labels='{"rack": "a;b"}', time_zone="europe/berlin").status_code == 302
    assert last_audit().endswith("birch: job slots from none to 2; time zone from none to Europe/Berlin")
    node = api.node("birch")
    assert (node["slots"], node["labels"], len(node["notes"])) == (2, {"rack": "a;b"}, 6000)


def test_the_admin_edits_and_deletes_declared_cards_in_words(api):
    Node.objects.create(name="birch")
    patch(api, gpus=[{"type": "t4"}] * 2)
    rows = {"gpus-TOTAL_FORMS": 2, "gpus-INITIAL_FORMS": 2, "gpus-0-speed": 2, "gpus-1-DELETE": "on"}
    for gpu in Gpu.objects.all():
        rows |= {f"gpus-{gpu.index}-{key}": getattr(gpu, key) for key in ("id", "index", "type")}
    assert in_the_admin(api, **rows).status_code == 302
    assert [gpu["speed"] for gpu in api.node("birch")["gpus"]] == [2]
    assert "(speed from none to 2" in last_audit() and "deleted card birch card 1" in last_audit()


def test_the_admin_refuses_two_cards_with_one_uuid(api, host):
    host()
    rows = {
        f"gpus-{row}-{key}": value
        for row in range(2)
        for key, value in {"index": 0, "type": "t4", "uuid": "a"}.items()
    }
    assert b"the same UUID" in in_the_admin(api, **rows, **{"gpus-TOTAL_FORMS": 2}).content
    assert not Gpu.objects.exists()


def test_an_owner_sets_only_the_hours_of_their_own_node(api, host, person):
    host(), host("cedar")
    ann, bob = person("ann"), person("bob")
    patch(api, owner="ann")
    assert patch(ann, hours="Sat", time_zone="Asia/Tokyo").json()["zone"] == "Asia/Tokyo"
    refused = [patch(ann, trust_everyone=True), patch(ann, owner=None), patch(ann, speed=9)]
    refused += [patch(ann, "cedar", hours="Sat"), patch(bob, hours="Sun")]
    refused += [ann.send("PATCH", "/nodes", {"all": True, "hours": "Sun"})]
    ann.browser.post("/nodes/birch/operate", {"action": "set", "trust_everyone": "on"})
    assert "Save settings" in ann.page("/nodes/birch") and "Save settings" not in bob.page("/nodes/birch")
    User.objects.filter(username="ann").update(read_only=True)
    assert {one.status_code for one in [*refused, patch(ann, hours="Sun")]} == {403}
    assert (api.node("birch")["hours"], api.node("birch")["trust_everyone"]) == ("Sat", False)


def test_enrolling_is_audited(api, host):
    host()
    [entry] = AuditEntry.objects.filter(text__contains="Enrolled")
    assert entry.username == "root" and entry.text.startswith("Node birch: Enrolled with join token")


def test_workers_behind_the_server_are_marked(api, host, monkeypatch):
    monkeypatch.setattr("gpufleet.__version__", "0.10.0")
    facts = {"a": {"version": "0.9.0"}, "b": {"version": "0.10.0"}, "c": {"version": "odd"}}
    for name, told in (facts | {"d": {"version": "0.10.0", "trainer_version": 1}}).items():
        node = host(name)
        node.facts |= told
        node.sync()
    listed = [(node["version"], node["outdated"]) for node in api.get("/nodes").json()["items"]]
    assert listed == [("0.9.0", True), ("0.10.0", False), ("odd", False), ("0.10.0", True)]
    assert api.page("/nodes?behind=1").count("data-node=") == 2
