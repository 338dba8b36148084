"""Selftests and link tests: where and when they start, and what is kept of their reports."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from fleet.diagnostics import links
from fleet.inventory.models import CardSpeed
from fleet.lifecycle.timeouts import TimeoutWatch
from tests.fleet.standins import card, plan

PASSED = {"name": "speed", "result": "passed", "detail": "<b>fast</b>", "device": "cuda:0"}
LISTENED = {"interface": "eth0", "has_address": True, "addresses": ["10.0.0.7"]}


def selftest(api, name="birch", **options):
    answer = api.post(f"/nodes/{name}/selftests", options)
    assert answer.status_code == 201, answer.json()
    plan()
    return answer.json()["id"]


def report(node, job, tflops=None, checks=(PASSED,), ending="completed"):
    """End a selftest. `tflops` is by the index of each card."""
    speeds = [
        {"device": f"cuda:{at}", "uuid": f"GPU-{node.name}-{index}", "dtype": "bfloat16", "tflops": rate}
        for at, (index, rate) in enumerate((tflops or {}).items())
    ]
    found = {"device": "a card", "checks": checks, "versions": {"torch": "2.9"}, "speeds": speeds}
    node.put(job, "report.json", json.dumps(found).encode())
    node.end(job, ending)


def cards_given(node, job):
    return [int(share["uuid"][-1]) for share in node.orders[job]["cards"]]


def speeds(api, name="birch"):
    return [gpu["speed"] for gpu in api.node(name)["gpus"]]


def test_a_selftest_takes_the_free_cards_ahead_of_the_queue_and_never_anothers(api, host):
    node = host(cards=[card(0), card(1), card(2), card(3, used_mb=20000)])
    other = api.submit(resources={"vram": "1GiB"}, preemptible=True, priority=0)
    node.start()
    [taken] = cards_given(node, other)
    api.submit(resources={"gpus": 3})
    job = selftest(api)
    assert node.start() == [job]
    assert cards_given(node, job) == sorted({0, 1, 2} - {taken})
    assert any(f"leaves out what is in use or unhealthy: cards {taken}, 3" in one for one in api.events(job))
    assert (node.orders[job]["cpus"], selftest(api)) == (4, job)


def test_a_selftest_of_a_busy_card_waits_stops_nobody_and_starts_under_a_drain(api, host):
    node = host(cards=[card()])
    other = api.submit(resources={"gpus": 1}, preemptible=True, priority=0)
    node.start()
    job = selftest(api, gpus=[0], only="nvml,speed")
    assert "a cordon keeps other jobs" in api.job(job)["placement"]["summary"]
    assert f"Job {job}</a>, selftest of birch, is queued" in api.page("/nodes/birch")
    assert node.told_to_stop(other) is None
    api.post("/nodes/birch/cordon", {"reason": "suspect", "gpu": 0})
    api.post("/nodes/birch/drain", {"reason": "suspect", "deadline": "0s"})
    assert "run nowhere" not in api.get("/alerts").text
    node.end(other)
    assert node.start() == [job]
    assert node.orders[job]["spec"]["selftest"]["only"] == ["nvml", "speed"]
    TimeoutWatch().check()
    assert node.told_to_stop(job) is None


def test_a_selftest_keeps_off_a_card_that_is_about_to_be_booked(api, host):
    node, soon = host(cards=[card(0), card(1)]), datetime.now(UTC) + timedelta(minutes=5)
    [booked] = api.job(api.submit(None, kind="hold", start_at=soon.isoformat()))["booking"]["gpus"]
    job = selftest(api)
    assert (node.start(), cards_given(node, job)) == ([job], [1 - booked])


def test_a_measured_speed_replaces_the_tables_and_an_admins_replaces_that(api, host):
    node, _ = host(cards=[card(0), card(1), card(2)]), host("cedar", [card(0), card(1, name="Tesla T4")])
    api.send("PATCH", "/nodes/birch", {"gpu": 2, "speed": 3})
    job = selftest(api)
    node.start()
    checks = [PASSED | {"device": f"cuda:{at}"} for at in range(3)]
    report(node, job, {1: 165 / 8, 0: 165 * 8, 2: 165 * 8}, checks)
    assert api.job(job)["state"] == "succeeded"
    assert (speeds(api), speeds(api, "cedar")) == ([4, 0.25, 3], [4, 0.2])
    [kept] = api.get("/nodes/birch/selftests").json()["items"]
    assert (kept["passed"], kept["checks"], kept["versions"]) == (True, checks, {"torch": "2.9"})
    page = api.page("/nodes/birch")
    assert "&lt;b&gt;fast" in page and "placement goes by the 3.0 that an admin set" in page
    CardSpeed.objects.update(speed=2)
    api.send("PATCH", "/nodes/birch", {"gpu": 2, "speed": None})
    assert speeds(api) == [2, 2, 2]


def test_simulated_cards_are_labelled_and_get_no_speed(api, host):
    node = host(cards=[card(simulated=True)])
    job = selftest(api)
    node.start()
    report(node, job, {0: 1}, [PASSED | {"device": "cpu"}])
    [kept] = api.get("/nodes/birch/selftests").json()["items"]
    assert (kept["passed"], kept["cards"][0]["simulated"], kept["cards"][0]["speed"]) == (True, True, None)
    assert speeds(api) == [1] and "has no measured speed" in api.page("/nodes/birch")


@pytest.mark.parametrize(
    ("checks", "ending", "words"),
    [
        (
            [PASSED, {"name": "resume", "result": "failed", "detail": "It\0differs."}],
            "exit_code",
            "resume. It d",
        ),
        ([PASSED | {"result": "failed"}], "completed", "Failed: speed"),
        ([PASSED | {"device": "cpu"}], "completed", "torch found 0 of its 1 card"),
        ([], "completed", "no report that can be read"),
        ([PASSED], "time_limit", "time limit"),
    ],
)
def test_a_selftest_that_did_not_prove_the_cards_fails_and_says_why(api, host, checks, ending, words):
    node = host(cards=[card()])
    job = selftest(api)
    node.start()
    report(node, job, checks=checks, ending=ending)
    [kept], ended = api.get("/nodes/birch/selftests").json()["items"], api.job(job)
    assert (ended["state"], kept["passed"], kept["problem"]) == ("failed", False, ended["detail"])
    assert words in ended["detail"] and words in api.page("/nodes/birch")


def test_a_mistyped_check_or_a_cancel_counts_against_no_node(api, host):
    node = host()
    assert "'sped' is no check" in api.post("/nodes/birch/selftests", {"only": ["sped"]}).json()["detail"]
    # The node's own trainer may be older, and lack a check.
    mistyped = selftest(api, only=["speed"])
    node.start()
    node.end(mistyped, "exit_code", 2, log=b"usage: ...\nerror: 'speed' is no check\n")
    assert api.job(mistyped)["detail"] == "error: 'speed' is no check"
    cancelled = selftest(api)
    node.start()
    api.post(f"/jobs/{cancelled}/cancel")
    node.end(cancelled, "cancelled")
    assert api.job(cancelled)["state"] == "cancelled"
    assert api.get("/nodes/birch/selftests").json()["items"] == []


def test_what_cant_be_tested_is_refused_with_the_reason_and_nothing_is_queued(api, host, person):
    host(cards=[card(), card(1, problem="it has fallen off the bus")])
    old, _ = host("cedar"), host("elm")
    old.facts["runs_tests"] = False
    old.sync()
    job = {"kind": "selftest", "selftest": {"node": "birch"}}
    for who, path, body, words in [
        (person("ann"), "/jobs", job, "only an admin"),
        (api, "/jobs", job | {"resources": {"gpus": 1}}, "resources: has no use"),
        (api, "/jobs", {"kind": "link_test", "link_test": {"nodes": "birch,oak"}}, "there is no node oak"),
        (api, "/nodes/birch/selftests", {"gpus": [1]}, "fallen off the bus"),
        (api, "/nodes/birch/selftests", {"gpus": [7]}, "card 7 of birch is not there"),
        (api, "/nodes/birch/link-tests", {"peers": ["elm", "cedar"]}, "its worker is too old"),
        (api, "/nodes/birch/link-tests", {"peers": ["BIRCH"]}, "names birch itself"),
        (api, "/nodes/birch/link-tests", {"duration": "2h"}, "duration: must be from"),
    ]:
        assert words in who.post(path, body).json()["detail"]
    assert api.get("/jobs").json()["items"] == []


def link_test(api, one, other, dialled, listened=(), back=(("mbit_per_s", 900.0),)):
    """Run a link test in which `one` saw `dialled`, and `other` saw `listened` and `back`."""
    [job] = api.post(f"/nodes/{one.name}/link-tests", {"peers": [other.name]}).json()["items"]
    plan()
    for node, out, heard in ((one, dialled, ()), (other, back, listened)):
        assert node.start() == [job["id"]]
        out = {"address": "10.0.0.7", "port": 29500, "latency_ms": 0.2, **dict(out)}
        seen = {"dialled": out, "listened": LISTENED | dict(heard)}
        node.put(job["id"], "report.json", json.dumps(seen).encode())
    for node in (one, other):
        node.end(job["id"])
    return api.job(job["id"])


def test_link_tests_take_no_cards_and_take_turns_at_a_node(api, host):
    nodes = [host(name, [card()]) for name in ("ash", "birch", "cedar")]
    nodes[1].facts["address"] = "10.0.0.8"
    api.submit(resources={"gpus": 1, "node": "ash"})
    nodes[0].start(), nodes[1].sync()
    first, second = (job["id"] for job in api.post("/nodes/ash/link-tests").json()["items"])
    plan()
    assert [node.start() for node in nodes] == [[first], [first], []]
    order = nodes[0].orders[first]
    assert order["cards"] == []
    addresses = dict(zip(order["node_names"], order["node_addresses"], strict=True))
    assert addresses == {"ash": "10.0.0.7", "birch": "10.0.0.8"}
    assert f"waits for job {first}" in api.job(second)["placement"]["summary"]
    nodes[0].end(first), nodes[1].end(first)
    assert "left no report" in api.job(first)["detail"]
    assert nodes[2].start() == [second]


def test_a_links_results_are_kept_and_its_speed_is_the_last_of_its_slower_direction(api, host):
    ash, birch = host("ash"), host()
    assert links.mbit_per_s_between("ash", "birch") is None
    link_test(api, ash, birch, {"mbit_per_s": 94.0})
    job = link_test(api, ash, birch, {"mbit_per_s": 9400.0})
    assert job["state"] == "succeeded" and "ash to birch: 9.4 Gbit/s, 0.20 ms." in job["detail"]
    link_test(api, ash, birch, {"failure": {"what": "timeout", "address": "10.0.0.7", "port": 29500}})
    assert links.mbit_per_s_between("birch", "ash") == 900
    assert len(api.get("/nodes/birch/link-tests").json()["items"]) == 6
    latest = api.get("/nodes/birch/link-tests", latest=True).json()["items"]
    assert {(one["source"], one["failure"]) for one in latest} == {("ash", "filtered"), ("birch", None)}
    for name in ("ash", "birch"):
        assert all(
            words in api.page(f"/nodes/{name}") for words in ("29500-29999", "900 Mbit/s", "94 Mbit/s")
        )


@pytest.mark.parametrize(
    ("failure", "listened", "cause", "words"),
    [
        ({"what": "refused"}, {"error": "Address already in use"}, "port_in_use", "could not open port"),
        ({"what": "refused", "is_own": True}, {}, "wrong_address", "leads to ash itself"),
        ({"what": "timeout"}, {"has_address": False}, "wrong_address", "It has 10.0.0.7"),
        ({"what": "no_name"}, {}, "wrong_address", "can't resolve"),
        ({"what": "stranger"}, {}, "wrong_address", "Something other than birch"),
        ({"what": "refused", "is_picked": True}, {"interface": ""}, "wrong_address", "gloo would give"),
        ({"what": "no_route"}, {}, "unreachable", "has no route"),
        ({"what": "stalled"}, {}, "stalled", "MTU"),
    ],
)
def test_a_links_failure_is_named_by_what_both_ends_saw(api, host, failure, listened, cause, words):
    dialled = {"failure": {"address": "10.0.0.9", "port": 29500, **failure}}
    job = link_test(api, host("ash"), host(), dialled, listened)
    [kept] = [one for one in api.get("/nodes/ash/link-tests").json()["items"] if one["source"] == "ash"]
    assert (job["state"], kept["failure"], kept["problem"]) == ("failed", cause, job["detail"])
    assert words in job["detail"]
