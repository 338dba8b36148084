"""Who goes first: priority, fair share, quotas, reservations, ageing and preemption."""

from dataclasses import replace

import pytest

from scheduler import Allocation, CardUse, Estimate, Loan, Quota, Running, accrue_usage, plan
from tests.scheduler.builders import (
    DAY,
    GIB,
    HOUR,
    after,
    busy,
    job,
    node,
    places,
    run_queue,
    snapshot,
    wait_of,
)


def started(state, now=0):
    return list(places(plan(state, now)))


def victims(state, now=0):
    return sorted(preemption.victim_id for preemption in plan(state, now).preemptions)


def test_higher_priority_goes_first_and_equals_keep_their_order():
    queued = [job(1, submitted_s=2), job(2, submitted_s=1), job(3, submitted_s=3, priority=60)]
    assert started(snapshot([node("a", 3)], queued), 3) == [3, 2, 1]


def test_a_light_user_goes_before_a_heavy_one():
    queued = [job(1, user="ann"), job(2, user="bob", submitted_s=60)]
    assert started(snapshot([node("a")], queued, usage={"ann": 5 * HOUR}), 60) == [2]


def test_a_newcomer_does_not_wait_behind_a_whole_sweep():
    sweep = [job(at, user="ann") for at in range(100)]
    assert 100 in started(snapshot([node("a", 2)], [*sweep, job(100, user="bob", submitted_s=60)]), 60)


def test_usage_halves_in_a_half_life_and_does_not_depend_on_how_often_it_is_read():
    assert accrue_usage(1000, DAY) == pytest.approx(500)
    assert accrue_usage(accrue_usage(0, HOUR, 2), HOUR, 2) == pytest.approx(accrue_usage(0, 2 * HOUR, 2))


def test_a_quota_stops_its_own_project_only_and_says_so():
    queued = [job(at, project="p") for at in range(3)] + [job(3)]
    planned = plan(snapshot([node("a", 8)], queued, quotas={"p": Quota(gpus=2)}), 0)
    assert sorted(places(planned)) == [0, 1, 3]
    assert wait_of(planned, 2).explanation.summary == (
        "Project p has 0 cards left of its quota of 2 cards, and this job needs 1 card."
    )


def test_a_share_counts_against_a_quota_as_its_part_of_the_card():
    queued = [job(at, project="p", vram_mb=5 * GIB) for at in range(6)]
    assert len(started(snapshot([node("a", 8)], queued, quotas={"p": Quota(gpus=1)}))) == 4


def test_a_job_larger_than_its_quota_is_told_so_and_blocks_nothing():
    queued = [job(1, project="p", gpus=4), job(2, project="p", submitted_s=1)]
    planned = plan(snapshot([node("a", 8)], queued, quotas={"p": Quota(gpus=2)}), 3 * DAY)
    assert list(places(planned)) == [2] and "an admin can raise it" in wait_of(planned, 1).explanation.summary


def test_small_jobs_cannot_keep_a_large_one_from_its_projects_quota_for_ever():
    stream = [job(at, project="p", submitted_s=at * 3 * HOUR) for at in range(40)]
    state = snapshot([node("a", 8)], [*stream, job(99, project="p", gpus=4, submitted_s=1)])
    seconds = dict.fromkeys(range(100), 5 * HOUR)
    assert run_queue(replace(state, quotas={"p": Quota(gpus=4)}), seconds, 99)[99] < DAY + 6 * HOUR


@pytest.mark.parametrize(
    ("estimate", "within_s"),
    [(None, 2 * HOUR), (Estimate(HOUR, HOUR), 2 * HOUR), (Estimate(1, 2), DAY + 2 * HOUR)],
    ids=["no estimates", "right estimates", "far too short estimates"],
)
def test_a_large_job_starts_despite_an_endless_staggered_stream_of_small_ones(estimate, within_s):
    stream = [job(at, submitted_s=at * 500, estimate=estimate) for at in range(240)]
    state = snapshot([node("a", 8)], [*stream, job(999, gpus=8, submitted_s=HOUR, estimate=estimate)])
    assert run_queue(state, dict.fromkeys(range(1000), HOUR), 999)[999] <= HOUR + within_s


def test_a_job_stuck_on_one_node_does_not_use_up_the_reservation_of_another():
    stuck = [job(997, node="b"), job(998, node="b", priority=90, submitted_s=1)]
    stream = [job(at, submitted_s=1 + at * 500) for at in range(60)]
    state = snapshot([node("a", 8), node("b")], [*stuck, *stream, job(999, gpus=8, submitted_s=HOUR)])
    seconds = dict.fromkeys(range(1000), HOUR) | {997: 100 * DAY}
    assert run_queue(state, seconds, 999)[999] <= 2 * HOUR


def blocked_by_a_two_hour_job(*others):
    running = [job(1, estimate=Estimate(2 * HOUR, 2 * HOUR))]
    return busy([node("a", 2)], running, [job(2, gpus=2, priority=60), *others])


@pytest.mark.parametrize(
    ("length", "backfills"),
    [
        ({"time_limit_s": HOUR}, True),
        ({"estimate": Estimate(600, HOUR)}, True),
        ({"estimate": Estimate(600, 3 * HOUR)}, False),
        ({}, False),
    ],
)
def test_only_a_job_that_should_end_before_a_reservation_begins_may_backfill(length, backfills):
    planned = plan(blocked_by_a_two_hour_job(job(3, **length)), 0)
    assert wait_of(planned, 2).cause == "reserved"
    assert list(places(planned)) == [3] * backfills


def test_a_job_behind_a_reservation_is_told_whose_it_is_and_how_to_get_ahead():
    wait = wait_of(plan(blocked_by_a_two_hour_job(job(3)), 0), 3)
    assert wait.cause == "behind" and "reserved for job 2" in wait.explanation.summary
    assert "time limit" in wait.explanation.suggestion


def test_a_long_job_may_use_what_a_reservation_leaves_spare():
    assert started(blocked_by_a_two_hour_job(job(3, gpus=0))) == [3]


@pytest.mark.parametrize(("gpus", "soonest"), [(1, "n79"), (8, "n00")])
def test_a_large_fleet_reserves_the_node_that_fits_soonest_however_many_jobs_end_before(gpus, soonest):
    def run(at, card):
        left_s = DAY + at if card == 0 else 1000 - at
        held = Allocation(f"n{at:02}", (CardUse(card, 0, whole=True),))
        return Running(job(8 * at + card), (held,), remaining=Estimate(left_s, left_s))

    running = [run(at, card) for at in range(80) for card in range(8)]
    state = snapshot([node(f"n{at:02}", 8) for at in range(80)], [job(999, gpus=gpus)], running)
    assert f"reserved for it on {soonest}." in wait_of(plan(state, 0), 999).explanation.summary


@pytest.mark.parametrize(("too_large", "fitting"), [({"cpus": 4}, {"cpus": 3}), ({"ram_mb": 2 * GIB}, {})])
def test_a_job_that_just_fits_is_not_skipped_with_the_larger_ones_before_it(too_large, fitting):
    state = snapshot([node("a", cpus=3, ram_mb=GIB)], [job(1, **too_large), job(2, **fitting)])
    assert places(plan(state, 0)) == {2: "a"}


def test_a_job_that_cannot_fit_even_when_ours_end_reserves_nothing():
    nodes = [node("a", 2), node("b", 4, unavailable="offline")]
    assert started(snapshot(nodes, [job(1, gpus=4, priority=90), job(2)])) == [2]


def test_a_low_priority_job_overtakes_by_ageing():
    def first(now):
        return started(snapshot([node("a")], [job(1, priority=30), job(2, submitted_s=now)]), now)

    assert (first(HOUR), first(3 * DAY)) == ([2], [1])


def test_a_held_job_neither_starts_nor_reserves():
    planned = plan(snapshot([node("a")], [job(1, priority=90, held="It waits for job 7."), job(2)]), 0)
    assert list(places(planned)) == [2] and wait_of(planned, 1).explanation.summary == "It waits for job 7."


def test_a_wait_reason_stays_the_same_as_time_passes():
    state = blocked_by_a_two_hour_job(job(3, gpus=2), job(4, vram_mb=24 * GIB, gpus=2))
    assert plan(state, 1).waits == plan(state, HOUR).waits == plan(state, 1.5 * DAY).waits


def test_a_pass_stops_at_max_starts_and_asks_for_another():
    planned = plan(snapshot([node("a", 4)], [job(at) for at in range(4)], max_starts=2), 0)
    assert planned.more and len(planned.starts) == 2
    assert [wait.cause for wait in planned.waits] == ["deferred"] * 2


def spot(job_id, **values):
    return job(job_id, **{"preemptible": True, "priority": 10, **values})


def test_nothing_is_preempted_for_a_job_that_would_not_fit_even_then():
    assert victims(busy([node("a", 2)], [spot(1), job(2)], [job(3, gpus=2, priority=100)])) == []


def test_nothing_is_preempted_for_an_equal_priority_or_with_preemption_off():
    assert victims(busy([node("a")], [spot(1, priority=50)], [job(2)])) == []
    assert victims(busy([node("a")], [spot(1)], [job(2)], preemption=False)) == []


def test_one_large_victim_is_preferred_to_two_small_ones():
    running = [spot(1, node="a"), spot(2, node="a"), spot(3, gpus=2, priority=20)]
    assert victims(busy([node("a", 2), node("b", 2)], running, [job(4, gpus=2)])) == [3]


def test_among_equal_victims_the_lowest_priority_and_then_the_newest_goes():
    state = busy([node("a", 3)], [spot(1, priority=20), spot(2), spot(3)], [job(4)])
    running = tuple(replace(run, started_s=run.job.id * 600) for run in state.running)
    assert victims(replace(state, running=running), HOUR) == [3]


def test_a_crowded_card_loses_only_as_many_jobs_as_needed():
    running = [spot(at, vram_mb=GIB) for at in range(14)] + [spot(20, vram_mb=6 * GIB)]
    assert victims(busy([node("a")], running, [job(30, vram_mb=6 * GIB)])) == [20]


def test_room_made_by_preemption_is_kept_for_the_job_that_it_was_made_for():
    state = busy([node("a", 2)], [spot(1)], [job(2, gpus=2, priority=90), job(3, time_limit_s=60)])
    planned = plan(state, 0)
    assert not planned.starts and wait_of(planned, 2).cause == "preempting"
    assert "job 2, which has priority 90" in planned.preemptions[0].reason
    assert started(after(state, planned, 0), 10) == []


def test_a_preempted_job_runs_again_after_the_urgent_one():
    state = snapshot([node("a")], [spot(1), job(2, submitted_s=100)])
    assert run_queue(state, {1: HOUR, 2: 600}) == {2: 130, 1: 730}


def test_a_job_that_got_its_turn_by_ageing_is_not_preempted_at_once():
    state = snapshot([node("a")], [spot(1, priority=40), job(2, submitted_s=2 * DAY)])
    assert victims(after(state, plan(state, 2 * DAY), 2 * DAY), 2 * DAY + 1) == []


@pytest.mark.parametrize("loans", [(), (Loan("oak", owner="ann"),)], ids=["by priority", "as the owner"])
def test_a_job_whose_size_is_pending_stops_nobody_and_does_not_speak_for_a_like_job_behind_it(loans):
    pending = job(2, user="ann", priority=90, size_pending=True)
    state = replace(busy([node("oak")], [job(1, priority=10, preemptible=True)], [pending]), loans=loans)
    assert plan(state, 1).preemptions == ()
    sized = replace(pending, id=3, size_pending=False, submitted_s=1)
    [preemption] = plan(replace(state, queued=(pending, sized)), 1).preemptions
    assert (preemption.victim_id, preemption.for_id) == (1, 3)
    assert places(plan(replace(state, running=()), 1)) == {2: "oak"}
