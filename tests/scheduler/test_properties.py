"""What holds for every plan. The checks count in plain Python, apart from the planner's arrays."""

import json
import random
from collections import defaultdict
from dataclasses import asdict, replace
from functools import cache
from itertools import combinations

from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler import (
    Snapshot,
    check_fit,
    default_usable_mb,
    forecast,
    nominal_mb,
    plan,
    type_matches,
)
from tests.scheduler.builders import HOUR, after, places, run_queue
from tests.scheduler.strategies import NOW, rngs, some_fleet, some_job, some_snapshot

thorough = settings(max_examples=150)
# The properties share their cases, since building and planning one takes longer than checking it.
seeds = st.integers(0, 149)


@cache
def snapshot_of(seed):
    return some_snapshot(random.Random(seed))


@cache
def plan_of(seed):
    return plan(snapshot_of(seed), NOW)


@cache
def urgent_case(seed):
    """A snapshot with one urgent job queued, and its plan."""
    state = snapshot_of(seed)
    running = tuple(replace(run, stopping=False) for run in state.running)
    state = replace(state, running=running, queued=(replace(state.queued[0], priority=100),), quotas={})
    return state, plan(state, NOW, explain=())


def assert_card_holds(card, uses):
    usable_mb = default_usable_mb(card.total_mb, card.unified) or 0
    assert not card.unavailable
    if any(use.whole for use in uses):
        assert len(uses) == 1 and card.foreign_mb <= 1024
    else:
        assert sum(use.reserved_mb for use in uses) + card.foreign_mb <= usable_mb


def assert_node_holds(node, parts):
    assert not node.unavailable
    assert node.slots is None or len(parts) <= node.slots
    assert node.cpus is None or sum(part.cpus for part in parts) <= node.cpus
    ram_mb = sum(part.ram_mb for part in parts)
    for card in node.cards:
        if uses := [use for part in parts for use in part.cards if use.index == card.index]:
            assert_card_holds(card, uses)
            ram_mb += card.unified * sum(use.reserved_mb for use in uses)
    assert all(ram_mb <= limit for limit in (node.ram_mb, node.ram_available_mb) if limit)


def assert_part_serves(job, node, part):
    request, cards = job.request, {card.index: card for card in node.cards}
    assert (part.cpus, part.ram_mb) == (request.cpus, request.ram_mb)
    assert request.node in (None, node.name) and request.labels.items() <= node.labels.items()
    assert node.open_to is None or job.user in node.open_to
    assert len({use.index for use in part.cards}) == request.gpus
    for use in part.cards:
        card = cards[use.index]
        assert type_matches(card.type, request.gpu_types)
        if not use.whole:
            assert use.reserved_mb == request.vram_mb and not request.exclusive
        elif request.vram_mb:
            assert request.vram_mb <= (use.reserved_mb if card.unified else nominal_mb(card.total_mb))


@thorough
@given(seeds)
def test_no_plan_overcommits_a_card_or_a_node(seed):
    state = snapshot_of(seed)
    parts = defaultdict(list)
    for run in after(state, plan_of(seed), NOW).running:
        for part in run.allocations:
            parts[part.node].append(part)
    for node in state.nodes:
        if node.name in parts:
            assert_node_holds(node, parts[node.name])


@thorough
@given(seeds)
def test_a_job_gets_all_it_asked_for_on_distinct_nodes_or_waits_with_a_reason(seed):
    state = snapshot_of(seed)
    planned = plan_of(seed)
    jobs, nodes = {job.id: job for job in state.queued}, {node.name: node for node in state.nodes}
    assert sorted(answer.job_id for answer in planned.starts + planned.waits) == sorted(jobs)
    for start in planned.starts:
        job = jobs[start.job_id]
        assert len({part.node for part in start.allocations}) == len(start.allocations) == job.request.nodes
        for part in start.allocations:
            assert_part_serves(job, nodes[part.node], part)
    assert all(wait.explanation.summary.endswith(".") for wait in planned.waits)
    assert json.dumps(asdict(planned), allow_nan=False)


@thorough
@given(seeds)
def test_no_project_goes_over_its_quota(seed):
    state = snapshot_of(seed)
    cards = {(node.name, card.index): card for node in state.nodes for card in node.cards}
    running = after(state, plan_of(seed), NOW).running
    for project, quota in state.quotas.items():
        runs = [run for run in running if run.job.project == project]
        parts = [part for run in runs for part in run.allocations]
        uses = [(use, cards[part.node, use.index]) for part in parts for use in part.cards]
        gpus = sum(use.whole or use.reserved_mb / default_usable_mb(c.total_mb, c.unified) for use, c in uses)
        assert gpus <= quota.gpus + 1e-6 and len(runs) <= quota.jobs
        assert sum(part.cpus for part in parts) <= quota.cpus
        assert sum(part.ram_mb for part in parts) <= quota.ram_mb


@settings(max_examples=50)
@given(seeds)
def test_a_plan_depends_on_neither_input_order_nor_earlier_calls(seed):
    rng = random.Random(seed)
    state, first = some_snapshot(rng), plan_of(seed)

    def shuffled(items):
        return tuple(rng.sample(items, len(items)))

    plan(snapshot_of((seed + 1) % 150), NOW, explain=())
    nodes = shuffled([replace(node, cards=shuffled(node.cards)) for node in state.nodes])
    mixed = replace(state, nodes=nodes, running=shuffled(state.running), queued=shuffled(state.queued))
    assert plan(state, NOW) == plan(mixed, NOW) == first
    assert state == some_snapshot(random.Random(seed))


@given(seeds)
def test_leaving_out_explanations_changes_no_decision(seed):
    state = snapshot_of(seed)
    assert plan(state, NOW, explain=()) == replace(plan_of(seed), waits=())


@given(rngs)
def test_every_feasible_job_starts_in_the_end_and_no_other(rng):
    nodes = some_fleet(rng, troubled=False)
    jobs = [replace(some_job(rng, at, 0), submitted_s=rng.uniform(0, HOUR)) for at in range(12)]
    seconds = {job.id: rng.choice([10, HOUR, 30 * HOUR]) for job in jobs}
    starts = run_queue(Snapshot(nodes, queued=tuple(jobs)), seconds)
    assert starts.keys() == {job.id for job in jobs if check_fit(job.request, nodes) is None}


def starts_without(state, gone):
    running = tuple(run for run in state.running if run.job.id not in gone)
    return bool(plan(replace(state, running=running), NOW, explain=()).starts)


@thorough
@given(seeds)
def test_preemption_happens_exactly_when_it_lets_the_job_start_and_has_the_fewest_victims(seed):
    state, planned = urgent_case(seed)
    victims = [preemption.victim_id for preemption in planned.preemptions]
    # A job that waited two days before it started stands 20 points higher.
    allowed = [
        run.job.id
        for run in state.running
        if run.job.preemptible and not (run.job.priority == 90 and run.job.submitted_s < NOW - 24 * HOUR)
    ]
    assert bool(victims) == (not planned.starts and starts_without(state, allowed))
    if victims:
        assert set(victims) <= set(allowed) and starts_without(state, victims)
        # The best set for a gang is a covering problem, so there the promise is only that none is needless.
        pool = allowed if state.queued[0].request.nodes == 1 and len(allowed) < 12 else victims
        assert not any(starts_without(state, fewer) for fewer in combinations(pool, len(victims) - 1))


@thorough
@given(seeds)
def test_planning_again_while_victims_stop_preempts_nothing_more_for_the_same_job(seed):
    state, planned = urgent_case(seed)
    assert not plan(after(state, planned, NOW), NOW + 1, explain=()).preemptions


@settings(max_examples=40)
@given(seeds)
def test_a_forecast_agrees_with_the_plan_and_its_ranges_are_in_order(seed):
    state = snapshot_of(seed)
    etas = forecast(state, NOW, plays=2)
    assert etas.keys() == {job.id for job in state.queued} | {run.job.id for run in state.running}
    for job_id in places(plan_of(seed)):
        assert etas[job_id].start_p50_s == 0 or "preempted" in etas[job_id].basis
    for eta in etas.values():
        assert eta.basis
        for early, late in (
            (eta.start_p50_s, eta.start_p90_s),
            (eta.start_p50_s, eta.finish_p50_s),
            (eta.finish_p50_s, eta.finish_p90_s),
        ):
            assert late is None or 0 <= early <= late + 1e-6
