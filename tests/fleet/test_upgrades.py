"""The wheel that the server hands out, and the order in which it upgrades workers."""

import io
import zipfile
from datetime import timedelta

import pytest
from django.utils import timezone

from fleet.inventory import wheels
from fleet.inventory.models import Node


@pytest.fixture
def fleet(api, host):
    nodes = [host(name) for name in ("ash", "elm", "oak")]
    for node in nodes:
        node.facts |= {"takes_upgrades": True, "build": "older"}
        node.sync()
    return nodes


def act(api, action, **body):
    return {one["name"]: one["outcome"] for one in api.post(f"/node-actions/{action}", body).json()["nodes"]}


def told(node):
    return node.send().json()["upgrade"]


def finish(node, problem=""):
    node.facts["upgraded"] = {"id": told(node), "problem": problem}
    node.facts["build"] = "older" if problem else wheels.of_gpufleet().build
    node.sync()
    node.sync()


def states(api):
    return [node["upgrade"] and node["upgrade"]["state"] for node in api.get("/nodes").json()["items"]]


def test_workers_are_upgraded_one_at_a_time_and_a_failure_stops_the_rest(api, fleet):
    ash, elm, _ = fleet
    act(api, "upgrade", all=True)
    assert [bool(told(node)) for node in fleet] == [True, False, False]
    finish(ash)
    assert [bool(told(node)) for node in fleet] == [False, True, False]
    finish(elm, "No space <left> on device")
    assert not any(map(told, fleet))
    assert states(api) == ["succeeded", "failed", "cancelled"]
    assert [api.node(node.name)["outdated"] for node in fleet] == [False, True, True]
    assert "No space &lt;left&gt; on device" in api.page("/nodes/elm")

    assert act(api, "upgrade", all=True)["ash"] == "ash is up to date."
    assert told(elm) not in ("", elm.facts["upgraded"]["id"])


def test_a_worker_that_falls_silent_in_its_turn_fails_and_stops_the_rest(api, fleet):
    act(api, "upgrade", all=True)
    assert told(fleet[0])
    Node.objects.filter(name="ash").update(last_seen_at=timezone.now() - timedelta(minutes=11))
    assert not told(fleet[1])
    assert states(api) == ["failed", "cancelled", "cancelled"]


def test_an_upgrade_is_started_and_cancelled_from_the_pages(api, fleet):
    assert "Upgrade its worker" in api.page("/nodes/ash")
    api.browser.post("/nodes", {"action": "upgrade", "nodes": ["ash", "elm"]})
    assert told(fleet[0]) and "Cancel the upgrade" in api.page("/nodes/ash")
    api.browser.post("/nodes/ash/operate", {"action": "cancel-upgrade"})
    assert [bool(told(node)) for node in fleet] == [False, True, False]


def test_a_worker_that_was_installed_by_hand_is_named_and_left_alone(api, host):
    node = host()
    assert "installed by hand" in act(api, "upgrade", all=True)["birch"]
    assert not told(node)


def test_the_wheel_has_the_hooks_the_templates_and_programs_that_can_be_run(host):
    answer = host().call("/wheels/gpufleet", None, method="get")
    with zipfile.ZipFile(io.BytesIO(answer.content)) as wheel:
        names = set(wheel.namelist())
        assert {"_gpufleet_import_order.pth", "fleet/templates/base.html", "trainer/py.typed"} <= names
        assert not [name for name in names if name.endswith(".pyc") or name.startswith("tests")]
        assert wheel.getinfo("worker/injected/bin/accelerate").external_attr >> 16 & 0o111
