"""The sentences that users read."""

import re
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, assume, given, settings

from scheduler import Node, Request, check_fit, plan, preview
from tests.scheduler.builders import GIB, busy, job, node, snapshot, wait_of
from tests.scheduler.strategies import NOW, rngs, some_snapshot

FLEET = (
    node("ash", 2, "a100", 40 * GIB, cpus=8, ram_mb=64 * GIB, labels={"room": "lab2"}),
    node("birch", cpus=8, ram_mb=32 * GIB),
    Node("cedar", cpus=16, ram_mb=16 * GIB),
)


def test_a_decision_lists_the_winner_the_runners_up_and_the_rejected_with_numbers():
    explanation = plan(snapshot(FLEET, [job(1, vram_mb=8 * GIB)]), 0).starts[0].explanation
    winner, *_, rejected = explanation.candidates
    assert explanation.summary == "Placed on ash, card 0 (a100): this is the fastest suitable card with room."
    assert (winner.node, winner.reason, winner.factors["speed"]) == (
        "ash",
        "chosen: a100 with 34 GiB free",
        1.2,
    )
    assert winner.score > next(c.score for c in explanation.candidates if c.node == "birch")
    assert (rejected.node, rejected.fits, rejected.reason) == ("cedar", False, "has no cards")


def test_a_pinned_job_is_placed_for_its_pin():
    summary = plan(snapshot(FLEET, [job(1, node="birch")]), 0).starts[0].explanation.summary
    assert summary == "Placed on birch, card 0 (rtx-4090): the job is pinned to this node."


def test_a_large_fleet_is_summarised():
    nodes = [node(f"n{at:03}", unavailable="offline" * (at >= 50)) for at in range(200)]
    explanation = plan(snapshot(nodes, [job(1)]), 0).starts[0].explanation
    assert len(explanation.candidates) <= 12
    counted = sum(map(int, re.findall(r"\d+", explanation.others)))
    assert "out of service" in explanation.others and counted + len(explanation.candidates) == 200


@pytest.mark.parametrize(
    ("host", "running", "asked", "reason"),
    [
        (node("a"), {}, {}, "On a, card 0 (rtx-4090) is busy with 1 job."),
        (node("a", 2), {"gpus": 2}, {}, "a has room on none of its 2 cards; card 0 (rtx-4090) is busy"),
        (node("a", 2), {}, {"gpus": 2}, "a has room on 1 card, of the 2 needed;"),
        (node("a"), {"vram_mb": 15_000}, {"vram_mb": 8 * GIB}, "has 5,879 MiB free, of the 8 GiB needed."),
        (node("a", 2, cpus=4), {"cpus": 3}, {"cpus": 2}, "a has 1 CPU free, of the 2 needed."),
        (node("a", 2, ram_mb=8 * GIB), {"ram_mb": 6 * GIB}, {"ram_mb": 4 * GIB}, "a has 2 GiB of RAM free,"),
        (node("a", 2, slots=1), {}, {}, "a is at its limit of 1 job at once."),
        (node("a", 2, open_to=frozenset()), {"admin": True}, {}, "a takes only admins' jobs"),
    ],
)
def test_a_waiting_job_says_what_is_short(host, running, asked, reason):
    state = busy([host], [job(1, **running)], [job(2, **asked)])
    assert reason in wait_of(plan(state, 0), 2).explanation.summary


def test_a_waiting_job_names_the_node_that_comes_closest():
    state = busy(FLEET, [job(1, gpus=2), job(2, vram_mb=2 * GIB)], [job(3, vram_mb=20 * GIB)])
    assert "On birch, card 0 (rtx-4090) has 18,831 MiB free" in wait_of(plan(state, 0), 3).explanation.summary


@pytest.mark.parametrize(
    ("asked", "suggestion"),
    [
        ({"vram_mb": 20 * GIB}, "At 18 GiB it would start now on birch."),
        ({}, "With a share of 18 GiB instead of a whole card it would start now on birch."),
        ({"vram_mb": GIB, "cpus": 8}, "With 7 CPUs it would start now on birch."),
        ({"vram_mb": GIB, "node": "ash"}, "Without the pin to ash it would start now on birch."),
        ({"vram_mb": GIB, "gpu_types": ("a100",)}, "With any type of card it would start now on birch."),
        ({"gpus": 2}, ""),
    ],
)
def test_a_waiting_job_is_told_the_smallest_change_that_would_start_it(asked, suggestion):
    state = busy(FLEET, [job(1, gpus=2), job(2, vram_mb=2 * GIB)], [job(3, **asked)])
    assert wait_of(plan(state, 0), 3).explanation.suggestion == suggestion


@settings(max_examples=20, suppress_health_check=[HealthCheck.filter_too_much])
@given(rngs)
def test_following_a_suggested_size_starts_the_job(rng):
    state = some_snapshot(rng)
    one = replace(state.queued[0], request=Request(gpus=1, vram_mb=24 * GIB), project="default")
    waits = plan(replace(state, queued=(one,)), NOW).waits
    found = waits and re.match(r"At (\d+) GiB", waits[0].explanation.suggestion)
    assume(found)
    smaller = replace(one, request=Request(gpus=1, vram_mb=int(found[1]) * GIB))
    assert plan(replace(state, queued=(smaller,)), NOW).starts


@pytest.mark.parametrize(
    ("asked", "field", "message"),
    [
        ({"gpus": 3}, "gpus", "No node can give 3 cards; the largest request that fits is gpus: 2 per node."),
        ({"gpus": 1, "vram_mb": 48 * GIB}, "vram", "the largest request that fits is vram: 40 GiB"),
        (
            {"gpus": 1, "cpus": 12},
            "cpus",
            "12 CPUs as well as 1 whole card; the largest request that fits is cpus: 8",
        ),
        ({"ram_mb": 65 * GIB}, "ram", "the largest request that fits is ram: 64 GiB."),
        ({"gpus": 1, "nodes": 3}, "nodes", "the largest request that fits is nodes: 2."),
        ({"gpus": 1, "gpu_types": ("h100",)}, "gpu_types", "a card of type h100, only a100 and rtx-4090."),
        ({"labels": {"room": "lab3"}}, "labels", "the labels in use are room=lab2."),
        ({"node": "oak"}, "node", "No node is named oak; the fleet has ash, birch and cedar."),
        ({"gpus": 1, "node": "cedar"}, "gpus", "cedar can't give a card;"),
    ],
)
def test_a_request_that_can_never_run_names_the_field_and_what_would_fit(asked, field, message):
    misfit = check_fit(Request(**asked), FLEET)
    assert misfit.field == field and message in misfit.message


def test_an_offline_node_still_counts_as_able_to_run_a_job():
    nodes = [node("a", unavailable="offline")]
    assert check_fit(Request(gpus=1), nodes) is None
    assert "a is offline." in wait_of(plan(snapshot(nodes, [job(1)]), 0), 1).explanation.summary


def test_an_empty_fleet_says_to_start_a_worker():
    assert "start a worker" in wait_of(plan(snapshot([], [job(1)]), 0), 1).explanation.summary
    assert preview(snapshot([]), job(1), 0).misfit.field == "nodes"


def test_a_preview_gives_the_decision_that_a_submission_would_get():
    state = busy(FLEET, [job(1, gpus=2, time_limit_s=600)])
    now = preview(state, job(2), 0)
    assert (
        now.starts_now and now.explanation == plan(replace(state, queued=(job(2),)), 0).starts[0].explanation
    )
    later = preview(state, job(2, gpus=2), 0)
    assert not later.starts_now and later.eta.start_p50_s == 600
