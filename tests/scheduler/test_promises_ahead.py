"""What limits, bookings and lending hours promise, through random days around a change of the clocks."""

from collections import Counter, defaultdict
from datetime import datetime
from functools import cache

from scheduler import default_usable_mb
from tests.scheduler.test_properties import assert_node_holds, assert_part_serves
from tests.scheduler.weeks import live_through

SEEDS = range(60)
story_of = cache(live_through)


def cards_of(run, state):
    cards = {(node.name, card.index): card for node in state.nodes for card in node.cards}
    return sum(
        1 if use.whole else use.reserved_mb / default_usable_mb(card.total_mb, card.unified)
        for part in run.allocations
        for use in part.cards
        for card in [cards[part.node, use.index]]
    )


def assert_within(quota, runs, state):
    assert quota.gpus is None or sum(cards_of(run, state) for run in runs) <= quota.gpus + 1e-6
    assert quota.cpus is None or sum(part.cpus for run in runs for part in run.allocations) <= quota.cpus
    assert quota.jobs is None or len(runs) <= quota.jobs


def test_no_sequence_takes_a_person_or_a_project_past_its_limit_or_overfills_a_node():
    for seed in SEEDS:
        story = story_of(seed)
        state = story.state
        for running in story.moments:
            for user, quota in state.user_quotas.items():
                assert_within(quota, [run for run in running if run.job.user == user], state)
            for quota in state.quotas.values():
                assert_within(quota, [run for run in running if run.job.project != "other"], state)
            parts = defaultdict(list)
            for part in (part for run in running for part in run.allocations):
                parts[part.node].append(part)
            for node in state.nodes:
                assert_node_holds(node, parts[node.name])


def test_a_booking_starts_on_time_unless_its_maker_was_told_of_a_job_that_was_running_already():
    on_time = told = 0
    for seed in SEEDS:
        story = story_of(seed)
        began = {run.job.id: run.started_s for run, _, _ in story.stays}
        for job_id, (booking, warning, running_then) in story.bookings.items():
            # One that is made at short notice waits out the grace of those that it stops.
            due_s = max([booking.start_s, *(booking.since_s + run.job.grace_s + 1 for run in running_then)])
            if began.get(job_id, float("inf")) <= due_s:
                assert began[job_id] >= booking.start_s
                on_time += 1
            elif booking.start_s < story.over_s:
                earlier = {(run.job.id, run.started_s) for run in running_then}
                stayed = {(run.job.id, run.started_s) for run, end_s, _ in story.stays if end_s > due_s}
                assert warning and earlier & stayed, (seed, job_id)
                told += 1
    assert on_time > 150 and told > 5 and sum(story_of(seed).refused for seed in SEEDS) > 20


def test_owners_and_bookings_too_get_only_nodes_that_suit_them():
    for seed in SEEDS:
        story = story_of(seed)
        nodes = {node.name: node for node in story.state.nodes}
        for run, _, _ in story.stays:
            for part in run.allocations:
                assert_part_serves(run.job, nodes[part.node], part)


def test_only_preemptible_jobs_and_borrowers_are_stopped():
    for seed in SEEDS:
        story = story_of(seed)
        owners = {loan.node: loan.owner for loan in story.state.loans}
        for run, _, stopped in story.stays:
            borrows = any(owners.get(part.node) not in (None, "", run.job.user) for part in run.allocations)
            assert not stopped or run.job.preemptible or borrows, seed


def test_no_job_is_stopped_again_and_again():
    for seed in SEEDS:
        assert max(Counter(run.job.id for run, _, _ in story_of(seed).stays).values(), default=0) < 12, seed


def is_lent(hours, zone, at_s):
    """By the wall clock alone, with none of the product's arithmetic on periods."""
    wall = datetime.fromtimestamp(at_s, zone)
    minute = wall.weekday() * 1440 + wall.hour * 60 + wall.minute
    return any(first <= minute + week < last for first, last in hours.spans for week in (0, 7 * 1440))


def test_no_borrowed_job_outstays_its_hours():
    borrowed = stopped_in_time = 0
    for seed in SEEDS:
        story = story_of(seed)
        owners = {loan.node: loan.owner for loan in story.state.loans}
        for run, end_s, stopped in story.stays:
            for node in (
                part.node for part in run.allocations if owners.get(part.node, run.job.user) != run.job.user
            ):
                moments = [*range(int(run.started_s) + 1, int(end_s), 600), max(end_s - 0.001, run.started_s)]
                assert all(is_lent(story.hours[node], story.zone, at_s) for at_s in moments), seed
                borrowed, stopped_in_time = borrowed + 1, stopped_in_time + stopped
    assert borrowed > 50 and stopped_in_time > 10
