"""What earlier runs say about run time, memory and card speed."""

import random
from dataclasses import replace

import pytest
from hypothesis import given

from scheduler import History, Progress, Request, Run, Work, grow_after_oom, refine_speeds, suggest_memory
from tests.scheduler.builders import DAY, GIB, HOUR
from tests.scheduler.strategies import rngs

TRAIN = Work("ann", "vision", command=("python", "train.py"), request=Request(gpus=1))
EVALUATE = replace(TRAIN, command=("python", "eval.py"))


def runs(work, *durations, first=0, **values):
    return [Run(first + at, work, first + at, seconds, **values) for at, seconds in enumerate(durations)]


def test_there_is_no_estimate_until_something_has_finished():
    assert History(runs(TRAIN, None)).estimate(TRAIN, DAY) is None


def test_an_estimate_backs_off_from_the_command_to_the_user_to_the_fleet():
    history = History(runs(TRAIN, 600, 600, 600))
    guesses = [history.estimate(work, DAY) for work in (TRAIN, EVALUATE, replace(EVALUATE, user="bob"))]
    assert [guess.p50_s for guess in guesses] == [600] * 3
    assert [guess.basis for guess in guesses] == [
        "3 runs of train.py in project vision",
        "3 runs of other commands by ann",
        "3 recent runs across the fleet",
    ]


def test_two_scripts_under_one_launcher_have_separate_histories():
    a, b = (replace(TRAIN, command=f"torchrun --nproc-per-node 2 {name}.py") for name in "ab")
    history = History(runs(a, 60, 60, 60) + runs(b, HOUR, HOUR, HOUR, first=10))
    assert (history.estimate(a, DAY).p50_s, history.estimate(b, DAY).p50_s) == (60, HOUR)
    assert history.estimate(a, DAY).p90_s < 120


def test_recent_runs_count_for_more():
    assert History(runs(TRAIN, *[60] * 6, *[HOUR] * 4)).estimate(TRAIN, DAY).p50_s == HOUR


def test_an_estimate_is_scaled_by_card_speed_and_by_the_amount_of_work():
    history = History(runs(replace(TRAIN, size=100), HOUR, speed=1.0))
    assert history.estimate(TRAIN, DAY, speed=2.0).p50_s == HOUR / 2
    assert history.estimate(replace(TRAIN, size=300), DAY).p50_s == 3 * HOUR


def test_simulated_runs_never_inform_a_real_estimate():
    history = History(runs(TRAIN, 5, simulated=True))
    assert history.estimate(TRAIN, DAY) is None and history.estimate(TRAIN, DAY, simulated=True).p50_s == 5


def test_running_jobs_count_as_lower_bounds_until_they_end():
    history = History(runs(TRAIN, 60, None, None, None))
    assert history.estimate(TRAIN, HOUR).p50_s > HOUR
    for run in runs(TRAIN, 60, 90, 90, 90):
        history.add(run)
    assert history.estimate(TRAIN, HOUR).p50_s == 90


@pytest.mark.parametrize(("seconds", "outcome"), [(HOUR, "clipped"), (0.96 * HOUR, "completed")])
def test_runs_at_or_near_their_time_limit_count_as_at_least_that_long(seconds, outcome):
    history = History(runs(replace(TRAIN, time_limit_s=HOUR), seconds, seconds, outcome=outcome))
    guess = history.estimate(TRAIN, DAY)
    assert guess.clipped and guess.p50_s > seconds and "cut short" in guess.basis


def test_no_estimate_exceeds_the_jobs_own_time_limit():
    history, limited = History(runs(TRAIN, HOUR)), replace(TRAIN, time_limit_s=600)
    assert history.estimate(limited, DAY).p90_s == 600
    assert history.remaining(limited, 500, DAY).p90_s == 100


def test_a_job_past_its_estimate_is_judged_by_the_runs_that_lasted_as_long():
    history = History(runs(TRAIN, 5 * HOUR, 5 * HOUR, *[600] * 8))
    assert history.estimate(TRAIN, DAY).p50_s == 600
    assert history.remaining(TRAIN, HOUR, DAY).p50_s == 4 * HOUR


def test_a_job_that_has_outrun_every_run_never_has_no_time_left():
    left = History(runs(TRAIN, 600)).remaining(TRAIN, 3 * HOUR, DAY)
    assert left.p50_s >= HOUR and "outrun" in left.basis


def test_live_progress_takes_over_until_it_goes_stale():
    history, progress = History(runs(TRAIN, 10 * HOUR)), Progress(25, 100)
    assert history.remaining(TRAIN, 100, DAY, progress=progress).p50_s == 300
    stale = replace(progress, age_s=HOUR)
    assert history.remaining(TRAIN, HOUR + 100, DAY, progress=stale).p50_s == 9 * HOUR - 100


def test_p90_covers_about_nine_runs_in_ten():
    rng, history, covered = random.Random(1), History(), 0
    for run in runs(TRAIN, *(rng.lognormvariate(6, 1) for _ in range(600))):
        guess = history.estimate(TRAIN, run.started_s)
        covered += bool(guess) and run.duration_s <= guess.p90_s
        history.add(run)
    assert 0.85 < covered / 600 < 0.95


@given(rngs)
def test_any_history_gives_finite_positive_estimates_in_order(rng):
    history = History(
        Run(
            at,
            rng.choice([TRAIN, EVALUATE, Work("bob", time_limit_s=60)]),
            rng.uniform(0, DAY),
            rng.choice([None, 0, 60, rng.uniform(0, DAY)]) if at else 60,
            rng.choice(["completed", "failed", "cancelled", "clipped"]),
            speed=rng.choice([None, 0.06, 2.0]),
        )
        for at in range(rng.randint(1, 12))
    )
    for guess in history.estimate(TRAIN, DAY), history.remaining(TRAIN, rng.choice([0, 60, DAY]), DAY):
        assert 0 < guess.p50_s <= guess.p90_s < 1e9 and guess.basis


def test_suggested_memory_covers_the_highest_recent_peak_with_a_margin():
    past = runs(TRAIN, 60, peak_vram_mb=8000, peak_ram_mb=2000) + runs(TRAIN, 60, first=1, peak_vram_mb=6000)
    found = suggest_memory(past + runs(EVALUATE, 60, first=2, peak_vram_mb=20_000), TRAIN)
    assert (found.vram_mb, found.ram_mb) == (9216, 2304) and "2 runs of train.py" in found.basis


@pytest.mark.parametrize("values", [{"outcome": "failed"}, {"simulated": True}])
def test_crashed_and_simulated_runs_suggest_no_memory(values):
    assert suggest_memory(runs(TRAIN, 60, peak_vram_mb=500, **values), TRAIN) is None


def test_a_run_that_ran_out_of_memory_raises_the_suggestion():
    asked = replace(TRAIN, request=Request(gpus=1, vram_mb=8 * GIB))
    past = runs(asked, 60, outcome="failed", out_of_memory="vram", peak_vram_mb=5 * GIB)
    assert suggest_memory(past, TRAIN).vram_mb == 12 * GIB


def test_a_retry_asks_for_half_as_much_again_up_to_what_the_fleet_has():
    assert grow_after_oom(8 * GIB) == 12 * GIB
    assert grow_after_oom(20 * GIB, most_mb=24 * GIB) == 24 * GIB
    assert grow_after_oom(24 * GIB, most_mb=24 * GIB) is None
    assert grow_after_oom(None) is None


def test_measured_runs_correct_the_ratio_of_two_card_speeds():
    past = runs(TRAIN, *[600] * 8, card_type="NVIDIA H100") + runs(TRAIN, *[660] * 8, card_type="rtx-4090")
    speeds = refine_speeds(past)
    assert 1.1 < speeds["h100"].speed / speeds["rtx-4090"].speed < 1.2 and speeds["h100"].runs == 8
    assert refine_speeds(replace(run, simulated=True) for run in past) == refine_speeds(past[:8]) == {}
