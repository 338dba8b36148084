"""The balancer, the sample tracker, the outer optimizers, compression and the parameter server."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from gpufleet.ddp_spec import DdpSpec
from trainer.parallel import balancer
from trainer.parallel.balancer import AnchorTuning
from trainer.parallel.compression import CODECS, EXACT, ErrorFeedback, top_k
from trainer.parallel.net.parameter_server import ParameterServer, Refused
from trainer.parallel.outer import OuterOptimizer
from trainer.parallel.sample_tracker import SampleTracker, as_ranges

CPU = torch.device("cpu")
speeds = st.lists(st.floats(1e-4, 1e3), min_size=1, max_size=12)


def vector(*values):
    return torch.tensor(values, dtype=torch.float32)


def counts(anchor, times_s, before=None, **options):
    ratios = balancer.speed_ratios(dict(enumerate(times_s)), before or {})
    return balancer.step_counts(anchor, list(ratios.values()), **options)


def test_counts_follow_speed_up_to_64_times():
    assert counts(10, [[0.3], [0.1], [0.12]]) == [10, 30, 25]
    assert counts(10, [[1], [0.001]]) == [10, 640]
    assert counts(10, [[1], [0.1]], max_batch_diff=5) == [10, 15]


def test_only_the_last_five_step_times_count():
    assert balancer.recent([9, 9, 1, 2], [3, 4, 5]) == [1, 2, 3, 4, 5]


def test_a_change_of_five_percent_is_ignored():
    assert counts(100, [[2.1], [1]], before={0: 1, 1: 2}) == [100, 200]
    assert counts(100, [[2.12], [1]], before={0: 1, 1: 2}) == [100, 212]


@given(speeds, st.integers(1, 1000))
def test_the_slowest_rank_takes_the_anchor_and_no_rank_outlasts_it(times_s, anchor):
    steps = counts(anchor, [[time_s] for time_s in times_s])
    assert min(steps) == anchor and max(steps) <= 64 * anchor
    assert all(
        (n - 0.501) * time_s <= anchor * max(times_s) for n, time_s in zip(steps, times_s, strict=True)
    )


@given(st.integers(0, 5000), speeds, st.integers(1, 2))
def test_shares_add_up_and_none_is_too_small_to_train_on(total, weights, least):
    shares = balancer.apportion(total, weights, least)
    assert sum(shares) == total
    assert all(share == 0 or share >= min(least, total) for share in shares)
    if total >= least * len(weights):
        assert min(shares) >= least
    quotas = [total * weight / sum(weights) for weight in weights]
    if min(quotas) >= least:
        assert all(abs(share - quota) <= 1 for share, quota in zip(shares, quotas, strict=True))


@pytest.mark.parametrize(
    ("anchor", "average_s", "expected"),
    [(10, 0.5, 10), (100, 7.5 / 0.925, 150), (10, 90, 20), (800, 8000, 1000), (1, 0.06, 2)],
)
def test_the_anchor_grows_with_the_overhead_above_five_percent(anchor, average_s, expected):
    assert balancer.retuned(AnchorTuning(anchor), 1, average_s, lr=1, max_anchor=1000).anchor == expected


@pytest.mark.parametrize(("lr", "expected"), [(0.71, 40), (0.69, 20)])
def test_a_learning_rate_drop_over_thirty_percent_halves_the_anchor(lr, expected):
    assert balancer.retuned(AnchorTuning(40, lr=1), 1, 0, lr, max_anchor=1000).anchor == expected


@pytest.mark.parametrize(
    ("divergences", "limit", "grows"),
    [
        ([0.01, 0.03, 0.06], balancer.DIVERGENCE_LIMIT, False),
        ([0.01, 0.03, 0.05], balancer.DIVERGENCE_LIMIT, True),
        ([0.07, 0.06, 0.08], balancer.DIVERGENCE_LIMIT, True),
        ([0.01, 0.03, 0.06, *[0.01] * 4], balancer.DIVERGENCE_LIMIT, False),
        ([0.01, 0.03, 0.06, *[0.01] * 5], balancer.DIVERGENCE_LIMIT, True),
        ([0.1, 0.2, 0.3], balancer.BLENDED_DIVERGENCE_LIMIT, True),
        ([0.1, 0.2, 0.31], balancer.BLENDED_DIVERGENCE_LIMIT, False),
    ],
)
def test_rising_divergence_stops_growth_until_five_calm_rounds(divergences, limit, grows):
    tuning = AnchorTuning(10)
    for divergence in divergences:
        tuning = balancer.with_divergence(tuning, divergence, limit)
    assert balancer.retuned(tuning, 1, 90, lr=1, max_anchor=1000).anchor == (20 if grows else 10)


def test_the_consensus_weighs_steps_to_the_power_gamma_and_an_idle_rank_not_at_all():
    assert balancer.consensus_weights([30, 10, 0], 1) == [0.75, 0.25, 0]
    assert balancer.consensus_weights([9, 1, 0], 0.5) == [0.75, 0.25, 0]
    assert balancer.consensus_weights([30, 10, 0], 0) == [0.5, 0.5, 0]


actions = st.tuples(
    st.sampled_from(["lend", "commit", "lose", "restart"]), st.integers(0, 3), st.integers(1, 40)
)


@given(st.integers(1, 300), st.lists(actions, max_size=60))
def test_whatever_is_lost_each_position_is_committed_once(length, history):
    tracker, lent, trained = SampleTracker(length), {rank: [] for rank in range(4)}, []
    for action, rank, size in history:
        if action == "lend":
            lent[rank] += tracker.lend(size)
        elif action == "commit":
            tracker.commit(as_ranges(lent[rank]))
            trained += lent[rank]
            lent[rank] = []
        elif action == "lose":
            lent[rank] = []
            tracker.recall([span for positions in lent.values() for span in as_ranges(positions)])
        else:
            tracker, lent = SampleTracker(length, tracker.committed), {rank: [] for rank in lent}
        out = [position for positions in lent.values() for position in positions]
        assert sorted(trained + out + tracker.peek(length)) == list(range(length))
        assert tracker.complete == (len(trained) == length)


def test_the_sample_tracker_refuses_a_second_commit():
    tracker = SampleTracker(10, [(0, 5)])
    with pytest.raises(ValueError, match="position 4"):
        tracker.commit([(4, 6)])
    assert tracker.committed == [(0, 5)]


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("none", -1, -2), ("slowmo", -0.7, -0.7 - 0.7 * 1.9), ("diloco", -1.33, -1.33 - 0.7 * 2.71)],
)
def test_outer_optimizers_on_two_windows_that_each_move_by_one(name, first, second):
    outer = OuterOptimizer(DdpSpec(policy="cadence", outer_optimizer=name))
    after = outer.step(vector(0), vector(-1))
    assert_close(after, vector(first))
    assert_close(outer.step(after, after - 1), vector(second))


def test_top_k_keeps_the_largest_magnitudes_in_index_order():
    values = vector(0.1, -0.5, 0.3, -0.8, 0.2)
    indices, kept = top_k(values, 2)
    assert indices.tolist() == [1, 3]
    assert_close(kept, vector(-0.5, -0.8))
    assert top_k(values, 9)[0].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(ValueError, match="k of 1"):
        top_k(values, 0)


@pytest.mark.parametrize("options", [{"compression": "topk", "topk_ratio": 0.1}, {"compression": "bf16"}])
def test_error_feedback_delays_values_and_loses_none(options):
    feedback = ErrorFeedback(DdpSpec(**options), 50, CPU)
    gradients = torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    received = torch.zeros(50)
    for gradient in gradients:
        feedback.encode(gradient)  # A message that was lost with its group.
        payload, left_out = feedback.encode(gradient)
        feedback.commit(left_out)
        CODECS[options["compression"]].add(received, payload)
    assert len(payload) == (40 if "topk_ratio" in options else 100)
    assert_close(received + feedback.error, gradients.sum(0))
    assert feedback.norm() == pytest.approx(float((gradients.sum(0) - received).norm()), abs=1e-4)


def server(length, ranks=(0, 1), max_staleness=1):
    made = ParameterServer(ranks, max_staleness)
    made.load(torch.zeros(length), version=0)
    return made


def test_a_pushed_gradient_is_applied_at_once_unless_it_is_stale():
    held, gradient = server(4), EXACT.encode(vector(1, 2, 3, 4))
    assert held.push(0, gradient, EXACT, lr=0.1, based_on=0)
    assert_close(held.parameters, vector(-0.1, -0.2, -0.3, -0.4))
    assert [held.push(1, gradient, EXACT, lr=0.1, based_on=0) for _ in range(2)] == [True, False]
    assert held.version == 2
    assert_close(held.parameters, vector(-0.2, -0.4, -0.6, -0.8))


def test_under_sync_the_mean_gradient_is_applied():
    held = server(1)
    held.push_all({0: (EXACT.encode(vector(2)), 1), 1: (EXACT.encode(vector(4)), 1)}, EXACT, 1, None)
    assert (held.parameters.tolist(), held.version) == ([-3], 1)


def test_a_wrong_length_or_rank_is_refused_and_changes_nothing():
    held, right, wrong = server(2), EXACT.encode(vector(1, 2)), EXACT.encode(vector(1, 2, 3))
    for request in (
        lambda: held.push(0, wrong, EXACT, 1, 0),
        lambda: held.push(0, CODECS["topk"].encode(vector(1, 2, 3)), CODECS["topk"], 1, 0),
        lambda: held.push(7, right, EXACT, 1, 0),
        lambda: held.push_all({0: (right, 1), 1: (wrong, 1)}, EXACT, 1, None),
        lambda: held.push_all({0: (right, 1)}, EXACT, 1, None),
        lambda: held.add_up({0: right, 1: wrong}, EXACT, 2),
    ):
        with pytest.raises(Refused):
            request()
    assert (held.parameters.tolist(), held.version) == ([0, 0], 0)


def test_bf16_is_summed_in_float32():
    # In bf16, 256 + 1 is 256.
    payloads = {rank: CODECS["bf16"].encode(vector(1 if rank else 256)) for rank in range(3)}
    assert server(0, ranks=range(3)).add_up(payloads, CODECS["bf16"], 1).tolist() == [258]
