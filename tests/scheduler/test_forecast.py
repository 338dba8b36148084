"""Start and finish times, from rollouts of the planner."""

from dataclasses import replace

import pytest

from scheduler import Estimate, forecast
from tests.scheduler.builders import HOUR, busy, job, node, snapshot

ONE_HOUR = Estimate(HOUR, 1.2 * HOUR, "3 runs")


def hour_long(ids, **values):
    return [job(at, estimate=ONE_HOUR, **values) for at in ids]


def test_a_ninth_job_behind_eight_on_eight_nodes_starts_in_one_hour_not_eight():
    eta = forecast(busy([node(f"n{at}") for at in range(8)], hour_long(range(8)), hour_long([8])), 0)[8]
    assert (eta.start_p50_s, eta.finish_p50_s) == (HOUR, 2 * HOUR)
    assert HOUR <= eta.start_p90_s <= 1.2 * HOUR and eta.finish_p90_s > eta.finish_p50_s
    assert eta.basis == "start: the queue played forward; run time: 3 runs"


def test_a_queue_forms_a_timeline_without_overlaps():
    etas = forecast(snapshot([node("a", 2)], hour_long(range(6))), 0)
    slots = {(eta.allocations[0].cards[0].index, eta.start_p50_s) for eta in etas.values()}
    assert slots == {(card, turn * HOUR) for card in range(2) for turn in range(3)}


def test_a_run_time_is_scaled_to_the_card_that_the_job_gets():
    state = snapshot([node("a", type="h100")], [job(1, estimate=Estimate(HOUR, HOUR, speed=1.0))])
    assert forecast(state, 0)[1].finish_p50_s == HOUR / 2


def test_a_job_past_its_estimate_is_not_expected_to_end_at_once():
    etas = forecast(busy([node("a")], hour_long([1]), hour_long([2])), 5 * HOUR)
    assert etas[2].start_p50_s == etas[1].finish_p50_s > HOUR


def test_live_remaining_time_comes_before_the_estimate():
    state = busy([node("a")], hour_long([1]), hour_long([2]))
    state = replace(state, running=(replace(state.running[0], remaining=Estimate(60, 90)),))
    assert forecast(state, 0)[2].start_p50_s == 60


def test_a_start_behind_a_job_of_unknown_length_is_unknown_and_says_why():
    eta = forecast(busy([node("a")], [job(1)], hour_long([2])), 0)[2]
    assert eta.start_p50_s is None and "not known yet" in eta.basis


def test_a_child_is_forecast_to_follow_its_parent():
    child = job(2, held="It waits for job 1.", after=(1,), estimate=ONE_HOUR)
    assert forecast(busy([node("a", 2)], hour_long([1]), [child]), 0)[2].start_p50_s == HOUR


def test_a_victim_is_forecast_to_resume_with_the_rest_of_its_work():
    state = busy([node("a")], hour_long([1], preemptible=True), hour_long([2], priority=90))
    etas = forecast(state, HOUR / 2)
    assert etas[2].start_p50_s <= 30 and "preempted" in etas[1].basis
    assert etas[1].finish_p50_s == pytest.approx(1.5 * HOUR, abs=30)


@pytest.mark.parametrize("work", [1, 3000])
def test_jobs_beyond_the_work_limit_still_get_a_fair_start(work):
    eta = forecast(snapshot([node("a", 4)], hour_long(range(200))), 0, work=work)[199]
    assert eta.start_p50_s == 49 * HOUR < eta.start_p90_s and "rough count" in eta.basis


def test_a_rough_count_lets_users_take_turns():
    sweep = [job(at, user="ann", estimate=Estimate(10 * HOUR, 10 * HOUR)) for at in range(50)]
    state = snapshot([node("a")], [*sweep, *hour_long([50], user="bob", submitted_s=20 * HOUR)])
    assert forecast(state, 20 * HOUR, work=1)[50].start_p50_s <= 10 * HOUR


def test_a_forecast_is_repeatable_whatever_the_order_of_its_input():
    state = snapshot([node("a"), node("b", 2)], hour_long(range(9)))
    assert forecast(state, 0) == forecast(
        replace(state, nodes=state.nodes[::-1], queued=state.queued[::-1]), 0
    )
