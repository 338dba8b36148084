"""Cordons, drains and changes: of one node, of several at once, and by a node's owner."""

import pytest

from fleet.accounts.models import AuditEntry
from fleet.inventory.models import Node
from tests.fleet.standins import card


@pytest.fixture
def rack(api, host):
    """Two nodes in lab2, and one elsewhere."""
    hosts = {name: host(name, [card(0), card(1)]) for name in ("ash", "birch", "cedar")}
    api.send("PATCH", "/nodes", {"nodes": ["ash", "BIRCH"], "labels": {"room": "lab2", "0": "a__b"}})
    return hosts


def states(api):
    return [node["state"] for node in api.get("/nodes").json()["items"]]


def cordoned(api, name="birch"):
    return [gpu["cordoned"] for gpu in api.node(name)["gpus"]]


def test_actions_and_settings_go_by_label(api, rack):
    lab2 = {"with_labels": {"room": "lab2", "0": "a__b"}}
    done = api.post("/node-actions/cordon", lab2 | {"reason": "dust"}).json()["nodes"]
    assert [node["name"] for node in done] == ["ash", "birch"]
    assert states(api) == ["cordoned", "cordoned", "online"]
    api.post("/node-actions/uncordon", lab2)
    api.send("PATCH", "/nodes", lab2 | {"slots": 2, "add_labels": "room=lab3"})
    assert states(api) == ["online"] * 3
    listed = api.get("/nodes", label=["room=lab3", "0=a__b"]).json()["items"]
    assert [(node["name"], node["slots"]) for node in listed] == [("ash", 2), ("birch", 2)]
    assert AuditEntry.objects.filter(text__contains="Cordoned: dust").count() == 2


@pytest.mark.parametrize(
    ("chosen", "status", "words"),
    [
        (
            {"with_labels": "room=lab9"},
            404,
            "No node is labelled room=lab9, so nothing was done. The labels in",
        ),
        ({"nodes": ["ash", "elm"]}, 404, "There is no node 'elm'"),
        ({}, 422, "just one of the three"),
        ({"with_labels": {}}, 422, "just one of the three"),
        ({"nodes": ["ash"], "all": True}, 422, "just one of the three"),
        ({"with_labels": "room=lab2;room=lab3"}, 422, "two values"),
        ({"all": True, "reason": " "}, 422, "reason: is required"),
    ],
)
def test_a_choice_that_is_unclear_or_matches_nothing_is_refused(api, rack, chosen, status, words):
    response = api.post("/node-actions/cordon", {"reason": "dust"} | chosen)
    assert (response.status_code, states(api)) == (status, ["online"] * 3)
    assert words in response.json()["detail"]


def test_if_one_node_refuses_none_is_changed(api, rack):
    api.submit(resources={"node": "birch"})
    entries = AuditEntry.objects.count()
    response = api.post("/node-actions/retire", {"all": True})
    assert response.json()["detail"] == "birch still has jobs. Drain it first. No node was changed."
    assert (states(api), AuditEntry.objects.count()) == (["online"] * 3, entries)


def test_putting_a_node_back_in_service_brings_back_its_cordoned_card(api, rack):
    api.post("/nodes/birch/cordon", {"gpu": 1, "reason": "fan"})
    outcome = api.post("/nodes/birch/uncordon").json()["outcome"]
    assert outcome == "birch is back in service. Lifted: the cordon of card 1 (fan)."
    assert cordoned(api) == [False, False]


def test_the_end_of_a_drain_says_which_card_stays_out_unless_it_is_asked_back(api, rack):
    api.post("/nodes/birch/cordon", {"gpu": 1, "reason": "fan"})
    for body, stays in (({}, True), ({"cards": True}, False)):
        api.post("/nodes/birch/drain", {"reason": "dust", "deadline": "1h"})
        node = api.post("/nodes/birch/uncordon", body).json()
        assert (node["state"], node["drain_at"], cordoned(api)) == ("online", None, [False, stays])
        assert ("Card 1 stays cordoned (fan)" in node["outcome"]) == stays


def test_a_cordon_during_a_drain_says_that_the_deadline_stands(api, rack):
    api.submit(resources={"node": "birch"})
    deadline = api.post("/nodes/birch/drain", {"reason": "dust", "deadline": "2h"}).json()["drain_at"]
    node = api.post("/nodes/birch/cordon", {"reason": "later"}).json()
    assert (node["state"], node["drain_at"]) == ("draining", deadline)
    assert "The drain's deadline stands: jobs still running in 2 h" in node["outcome"]
    assert "deadline stands" in AuditEntry.objects.latest("pk").text


def test_an_owner_cordons_and_lifts_only_their_own_cordon(api, rack, person):
    ann = person("ann")
    api.send("PATCH", "/nodes/birch", {"owner": "ann"})
    for body in ({}, {"gpu": 0}):
        assert ann.post("/nodes/birch/cordon", body | {"reason": "mine"}).status_code == 200
        assert "Put back in service" in ann.page("/nodes/birch")
        assert ann.post("/nodes/birch/uncordon").json()["outcome"].startswith("birch is back in service")
    for path, body in (("birch/drain", {"deadline": "1h"}), ("ash/cordon", {})):
        assert ann.post(f"/nodes/{path}", body | {"reason": "mine"}).status_code == 403
    assert ann.browser.post("/nodes/birch/operate", {"action": "retire"}).status_code == 403
    assert states(api) == ["online"] * 3


@pytest.mark.parametrize(
    ("action", "body"), [("cordon", {}), ("cordon", {"gpu": 0}), ("drain", {"deadline": "1h"})]
)
def test_an_owner_neither_lifts_nor_takes_over_what_an_admin_did(api, rack, person, action, body):
    ann, which = person("ann"), {"gpu": body.get("gpu")}
    api.send("PATCH", "/nodes/birch", {"owner": "ann"})
    ann.post("/nodes/birch/cordon", which | {"reason": "mine"})
    api.post(f"/nodes/birch/{action}", body | {"reason": "smoke"})
    before = api.node("birch")
    assert ann.post("/nodes/birch/cordon", which | {"reason": "mine"}).status_code == 409
    assert {ann.post("/nodes/birch/uncordon", one).status_code for one in (which, {"cards": True})} == {403}
    assert api.node("birch") == before and "Put back in service" not in ann.page("/nodes/birch")


def test_an_owner_does_not_lift_a_quarantine(api, rack, person):
    ann = person("ann")
    api.send("PATCH", "/nodes/birch", {"owner": "ann"})
    Node.objects.filter(name="birch").update(quarantine_reason="It fails every job.")
    ann.post("/nodes/birch/cordon", {"reason": "mine"})
    node = ann.post("/nodes/birch/uncordon").json()
    assert node["state"] == "unhealthy" and "stays in quarantine" in node["outcome"]
    assert ann.post("/nodes/birch/uncordon").status_code == 403


def test_the_admins_actions_say_what_they_did_and_are_audited(api, rack):
    form = {"action": "retire", "_selected_action": list(Node.objects.values_list("pk", flat=True)[:2])}
    assert b"ash is retired." in api.browser.post("/admin/inventory/node/", form, follow=True).content.lower()
    assert (len(states(api)), AuditEntry.objects.latest("pk").text) == (1, "Node birch: Retired")
