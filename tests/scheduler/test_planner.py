"""A `Planner` that is kept between snapshots makes the same plans as `plan`."""

import copy
import random
from dataclasses import replace

import pytest

from scheduler import POLICIES, Allocation, Estimate, Files, Planner, Quota, Running, forecast, plan, preview
from tests.scheduler.builders import DAY, GIB, HOUR, after, busy, job, node, places, snapshot
from tests.scheduler.strategies import NOW, some_job, some_node, some_snapshot


def change_one(rng, items, change):
    at = rng.randrange(len(items)) if items else None
    return tuple(change(item) if here == at else item for here, item in enumerate(items))


def drop_some(rng, items, most):
    gone = rng.sample(range(len(items)), min(len(items), rng.randint(1, most)))
    return tuple(item for at, item in enumerate(items) if at not in gone)


def submit(rng, state, now):
    taken = {one.id for one in state.queued} | {run.job.id for run in state.running}
    jobs = [some_job(rng, job_id, now) for job_id in rng.sample(range(2000), 3) if job_id not in taken]
    files = rng.choice([Files(), Files(GIB), Files(GIB, "base", 8 * GIB)])
    jobs = [replace(one, request=replace(one.request, files=files)) for one in jobs]
    return replace(state, queued=(*state.queued, *jobs))


def submit_copies(rng, state, now):
    """Equal jobs, so that only their ids order them."""
    taken = {one.id for one in state.queued} | {run.job.id for run in state.running}
    one = some_job(rng, 0, now)
    jobs = [replace(one, id=job_id) for job_id in rng.sample(range(2000), 4) if job_id not in taken]
    return replace(state, queued=(*state.queued, *jobs))


def end_jobs(rng, state, now):
    return replace(state, running=drop_some(rng, state.running, 3))


def requeue_victims(rng, state, now):
    victims = [replace(run.job, queued_s=now) for run in state.running if run.stopping]
    running = tuple(run for run in state.running if not run.stopping)
    return replace(state, running=running, queued=(*state.queued, *victims))


def cancel(rng, state, now):
    return replace(state, queued=drop_some(rng, state.queued, 4))


def edit_job(rng, state, now):
    edit = rng.choice([{"priority": 95}, {"held": "Paused."}, {"held": ""}, {"avoid": frozenset({"n0"})}])
    return replace(state, queued=change_one(rng, state.queued, lambda one: replace(one, **edit)))


def re_estimate(rng, state, now):
    left = Estimate(rng.choice([30, HOUR, DAY]), DAY)
    edit = {"remaining": left, "estimated_s": rng.choice([None, now, now - HOUR])}
    return replace(state, running=change_one(rng, state.running, lambda run: replace(run, **edit)))


def measure_use(rng, state, now):
    def measured(part):
        cards = tuple(replace(use, used_mb=rng.choice([0, 7 * GIB])) for use in part.cards)
        return replace(part, cards=cards, ram_used_mb=rng.choice([0, 5 * GIB]))

    def change(run):
        return replace(run, allocations=tuple(map(measured, run.allocations)))

    return replace(state, running=change_one(rng, state.running, change))


def read_nodes(rng, state, now):
    def read_card(card):
        readings = [{"foreign_mb": 9000, "holder": "bob"}, {"unavailable": "quarantined"}]
        return replace(card, **rng.choice(readings + [{"foreign_mb": 0, "unavailable": ""}] * 4))

    def read(one):
        return replace(
            one,
            cards=tuple(map(read_card, one.cards)),
            ram_available_mb=rng.choice([None, 3 * GIB, 40 * GIB]),
            disk_free_mb=rng.choice([None, 0, 4 * GIB]),
            models=rng.choice([frozenset(), frozenset({"base"})]),
        )

    return replace(state, nodes=tuple(read(one) if rng.random() < 0.5 else one for one in state.nodes))


def configure_node(rng, state, now):
    def change(one):
        faster = tuple(replace(card, speed=3.0) for card in one.cards)
        edits = {"cpus": 2, "ram_mb": 8 * GIB, "slots": 1, "labels": {"room": "a"}, "cards": faster}
        edits |= {"unavailable": "" if one.unavailable else "offline", "open_to": frozenset({"bob"})}
        return replace(one, **dict([rng.choice(list(edits.items()))]))

    return replace(state, nodes=change_one(rng, state.nodes, change))


def swap_nodes(rng, state, now):
    kept = rng.choice([state.nodes, drop_some(rng, state.nodes, 1)])
    new = [some_node(rng, f"new{rng.getrandbits(32)}", True) for _ in range(rng.randint(0, 1))]
    return replace(state, nodes=(*kept, *new))


def change_policy(rng, state, now):
    edits = [{"policy": rng.choice(list(POLICIES))}, {"max_starts": 1}, {"preemption": rng.random() < 0.5}]
    return replace(state, settings=replace(state.settings, **rng.choice(edits)))


def change_accounts(rng, state, now):
    return replace(
        state,
        usage={rng.choice(["ann", "bob", "cy"]): rng.choice([1e3, 1e7])},
        quotas=rng.choice([{}, {"capped": Quota(gpus=rng.choice([1.5, 6]))}]),
        recent=tuple(some_job(rng, 0, now).request for _ in range(rng.choice([0, 5]))),
    )


def copy_and_shuffle(rng, state, now):
    lists = {name: getattr(state, name) for name in ("nodes", "running", "queued")}
    return replace(
        state, **{name: tuple(map(copy.copy, rng.sample(old, len(old)))) for name, old in lists.items()}
    )


USUAL = [submit, submit_copies, end_jobs, requeue_victims, cancel, edit_job, re_estimate, measure_use]
EVENTS = [*USUAL, end_jobs, read_nodes, change_accounts, copy_and_shuffle] * 3
EVENTS += [configure_node, configure_node, swap_nodes, change_policy]


@pytest.mark.parametrize("seed", range(16))
def test_a_kept_planner_agrees_with_a_full_pass_after_every_event(seed):
    rng, planner, now = random.Random(seed), Planner(), NOW
    state = some_snapshot(rng)
    for step in range(25):
        events = rng.choices(EVENTS, k=rng.randint(1, 3))
        now += rng.choice([0, 1, 1, 60, 60, HOUR, DAY, -HOUR])
        for event in events:
            state = event(rng, state, now)
        explain = (
            None if step % 8 == 0 else [one.id for one in rng.sample(state.queued, len(state.queued))[:2]]
        )
        planned = planner.plan(state, now, explain)
        assert planned == plan(state, now, explain), f"step {step}: {[event.__name__ for event in events]}"
        committed = tuple(start for start in planned.starts if rng.random() < 0.8)
        state = after(state, replace(planned, starts=committed), now)


def test_equal_victims_go_by_id_whichever_the_planner_saw_first():
    state = busy([node("a", 2)], [job(at, preemptible=True) for at in (2, 1)], [job(3, priority=90)])
    planner = Planner()
    planner.plan(replace(state, running=state.running[:1]), 0)
    assert [preemption.victim_id for preemption in planner.plan(state, 0).preemptions] == [1]


def test_a_job_that_waited_for_disk_starts_once_a_reading_shows_enough():
    planner, queued = Planner(), [job(1, files=Files(GIB))]
    assert not planner.plan(snapshot([node("a", disk_free_mb=GIB - 1)], queued), 0).starts
    assert planner.plan(snapshot([node("a", disk_free_mb=GIB)], queued), 0).starts


def test_the_ram_that_an_ended_job_used_is_not_free_until_a_reading_shows_it():
    running = [Running(job(1, gpus=0), (Allocation("a", ram_used_mb=8 * GIB),))]
    planner, state = Planner(), snapshot([node("a", ram_available_mb=GIB)], [job(2, ram_mb=2 * GIB)], running)
    planner.plan(state, 0)
    assert not planner.plan(replace(state, running=()), 0).starts


def test_of_two_jobs_with_one_id_the_later_counts():
    planner, low, high, other = Planner(), job(1, priority=10), job(1, priority=90), job(2)
    for queued, first in (([low], 2), ([low, high], 1), ([high, low], 2), ([high, high], 1), ([low], 2)):
        assert list(places(planner.plan(snapshot([node("a")], [other, *queued]), 0))) == [first]


def test_a_planner_outlives_a_snapshot_that_it_refuses():
    planner, state = Planner(), snapshot([node("a"), node("b")], [job(1), job(2)])
    planner.plan(state, 0)
    with pytest.raises(ValueError, match="same name"):
        planner.plan(replace(state, nodes=(*state.nodes, node("a"))), 0)
    with pytest.raises(TypeError):
        planner.plan(replace(state, queued=(job(1), job("of another type"))), 0)
    assert places(planner.plan(state, 0)) == {1: "a", 2: "b"}


def test_a_planner_keeps_the_order_of_the_queue_through_many_passing_users():
    planner, state = Planner(), snapshot([], [job(1, priority=10), job(2, priority=90)])
    crowd = tuple(job(10 + at, user=f"user{at}") for at in range(200))
    planner.plan(replace(state, queued=state.queued + crowd), 0, explain=())
    assert [wait.job_id for wait in planner.plan(state, 0).waits] == [2, 1]


def estimated_at(estimated_s):
    """One of two cards is busy for 1,000 to 2,000 s from `estimated_s`, and a job waits for both."""
    state = busy([node("a", 2)], [job(1)], [job(2, gpus=2)])
    run = replace(state.running[0], remaining=Estimate(1000, 2000), estimated_s=estimated_s)
    return replace(state, running=(run,))


@pytest.mark.parametrize(
    ("estimated_s", "p50_s", "p90_s"), [(None, 1000, 2000), (4700, 700, 1700), (3500, 1, 500), (0, 1, 1)]
)
def test_the_time_left_counts_down_from_when_it_was_estimated(estimated_s, p50_s, p90_s):
    state, now = estimated_at(estimated_s), 5000
    eta = forecast(state, now)[1]
    assert (eta.finish_p50_s, eta.finish_p90_s) == pytest.approx((p50_s, p90_s))
    assert preview(state, job(3, gpus=2, priority=90), now).eta.start_p50_s == p50_s
    planner = Planner()
    planner.plan(state, 0)
    for limit_s, backfills in ((p50_s, True), (p50_s + 1, False)):
        short = job(3, priority=10, time_limit_s=limit_s)
        assert bool(planner.plan(replace(state, queued=(*state.queued, short)), now).starts) == backfills
