"""`policy: auto`: its choice as a pure function, its timing on a made-up clock, and real ranks."""

import time
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from gpufleet.schemas.parallel import AutoChoice
from tests.support.waiting import until
from tests.trainer.parallel import jobs
from tests.trainer.parallel.cluster import Cluster, train
from tests.trainer.parallel.test_failures import next_attempt
from trainer import checkpoints
from trainer.parallel import serialization
from trainer.parallel.auto import chooser, tuner
from trainer.parallel.auto.chooser import Choice, Figures, Link, Problem, Speed
from trainer.parallel.auto.survey import Survey

PROBLEM = Problem(values=10**7, batch_size=32, global_batch=64, epoch_samples=10**6)
FAST, SLOW = Link(1e-4, 1e10), Link(1e-3, 12.5e6)
SYNC = Choice("sync", "collective", "none", (0, 1))


def figures(step_s, link, devices=None):
    speeds = {
        rank: Speed(rank, devices[rank] if devices else "cuda", seconds / 32)
        for rank, seconds in enumerate(step_s)
    }
    return Figures(speeds, list(speeds), {tuple(speeds): {"collective": link, "server": link}})


def powers(low, high):
    return st.floats(low, high).map(lambda exponent: 10**exponent)


@st.composite
def cases(draw):
    count, per_node, batch_size = draw(st.integers(1, 6)), draw(st.integers(1, 3)), draw(st.integers(1, 64))
    devices = st.sampled_from(draw(st.sampled_from([["cuda"], ["cuda", "cpu"]])))
    speeds = {
        rank: Speed(rank // per_node, draw(devices), draw(powers(-5, 0)), draw(powers(-5, -1)))
        for rank in range(count)
    }
    links = {one: Link(draw(powers(-5, -1)), draw(powers(5, 11))) for one in ("collective", "server")}
    problem = Problem(
        int(draw(powers(1, 9))),
        batch_size,
        batch_size * count,
        int(draw(powers(0, 7))),
        backends=draw(st.sampled_from([PROBLEM.backends, ["server"]])),
        compressions=draw(st.sampled_from([PROBLEM.compressions, ["none"], ["topk"]])),
        anchor=draw(st.sampled_from([None, 5])),
        max_anchor=draw(st.sampled_from([5, 1000])),
    )
    able = [rank for rank in speeds if rank or count == 1 or draw(st.booleans())]
    return problem, Figures(speeds, able, {tuple(sorted({one.node for one in speeds.values()})): links})


@settings(max_examples=100, deadline=None)
@given(cases())
def test_the_choice_is_allowed_near_the_best_never_worse_than_a_rank_alone_and_exact_if_it_can_be(case):
    problem, measured = case
    chosen, options = chooser.choose(problem, measured), chooser.forecasts(problem, measured)
    choice, best = chosen.choice, max(option.value for option in options)
    assert choice.workers and set(choice.workers) <= set(measured.able)
    assert choice.backend in problem.backends and choice.compression in problem.compressions
    assert choice.backend == "server" or len({measured.speeds[rank].device for rank in choice.members}) == 1
    if choice.policy != "sync":
        assert choice.anchor <= problem.max_anchor and problem.anchor in (None, choice.anchor)
    alone = max(option.value for option in options if len(option.choice.workers) == 1)
    assert chosen.value >= 0.97 * alone and (chosen.value >= 0.9 * best or best < 1.15 * alone)
    if any(one.choice.is_exact and one.value >= max(0.9 * best, 0.97 * alone) for one in options):
        assert choice.is_exact


@pytest.mark.parametrize(
    ("step_s", "link", "policy", "workers"),
    [
        ([0.2, 0.2], FAST, "sync", (0, 1)),
        ([0.2, 0.6], FAST, "sync", (0, 1)),
        ([100, 100], SLOW, "sync", (0, 1)),
        ([0.2, 0.2], SLOW, "async", (0, 1)),
        ([0.2, 4], FAST, "cadence", (0,)),
        ([4, 0.2], FAST, "cadence", (1,)),
        ([0.2, 0.2], Link(1, 1e3), "cadence", (0,)),
    ],
)
def test_plain_cases(step_s, link, policy, workers):
    choice = chooser.choose(PROBLEM, figures(step_s, link)).choice
    assert (choice.policy, choice.workers) == (policy, workers)


@pytest.mark.parametrize(("lead_s", "may_be_benched"), [(0.26, False), (0.4, True)])
def test_rank_0_is_benched_only_if_it_is_clearly_slower(lead_s, may_be_benched):
    options = chooser.forecasts(PROBLEM, figures([lead_s, 0.2], SLOW))
    assert any(0 not in option.choice.workers for option in options) == may_be_benched


def test_cards_of_one_node_train_without_a_far_one_and_a_cpu_joins_through_the_server():
    speeds = {rank: Speed(rank // 2, "cuda", 0.01) for rank in range(4)}
    far = Figures(speeds, range(4), {(0, 1): {"collective": Link(1, 1e3)}})
    assert chooser.choose(replace(PROBLEM, global_batch=128), far).choice.workers == (0, 1)
    mixed = figures([0.2, 0.2], FAST, ["cuda", "cpu"])
    assert chooser.choose(PROBLEM, mixed).choice == replace(SYNC, backend="server")


def test_it_ignores_noise_follows_a_change_and_gives_back_only_a_rank_that_stays_slow():
    now_s = [0.0]
    tuning = tuner.Tuner(PROBLEM, per_node=1, clock=lambda: now_s[0])
    tuning.surveyed(Survey({"collective": FAST}, {0: "cuda", 1: "cuda"}, {0: {}, 1: {}}, 0.1))

    def after(choice, *step_s):
        for seconds in step_s:
            now_s[0] += 1
            tuning.timed(0, [0.2 / 32, 0])
            tuning.timed(1, [seconds / 32, 0], is_rehearsal=1 not in choice.workers)
            choice = tuning.review(choice, [0, 1], step=0, samples_left=10**6)
        return choice

    assert after(SYNC, 0.2, 0.2, 0.2, 5, 0.2, 0.3, 0.2) == SYNC
    assert (alone := after(SYNC, *[5] * 5)).workers == (0,) and not tuning.spare_nodes()
    assert after(alone, *[0.2] * 5) == SYNC and not tuning.spare_nodes()
    assert after(SYNC, *[5] * 40).workers == (0,) and tuning.spare_nodes() == [1]
    account = AutoChoice(**tuning.account)
    assert account.options[0].ranks == [0] and account.speeds[1].samples_per_s == pytest.approx(32 / 5)


def paced(params):
    """Emulates cards by sleeping. The rank `crawls` is 20 times slower, until a marker appears."""
    tuner.RELEASE_AFTER_S = (params.get("release_after_s", 1000),) * 2
    chooser.OPENING_EXCHANGE_S = 1000
    built = {"tally": jobs.tally, "classifier": jobs.classifier}[params["job"]](params)

    def loss(model, batch):
        if model.training:
            crawls = jobs.rank() == params.get("crawls") and not jobs.marker("recovered").exists()
            time.sleep(params.get("sample_s", 0.004) * len(batch[0]) * (20 if crawls else 1))
        return built["loss"](model, batch)

    return built | {"loss": loss}


def chosen(cluster):
    lines = cluster.metrics("ranks")
    auto = lines and lines[-1]["auto"]
    return auto and auto["options"] and (auto["policy"], auto["ranks"])


@pytest.mark.slow
def test_equal_ranks_on_a_fast_link_equal_one_process_from_the_first_step(tmp_path):
    params = {"job": "classifier", "optimizer": "adamw", "samples": 32, "sample_s": 0.15}
    cluster, state = train(tmp_path, paced, params=params, policy="auto", batch_size=4, epochs=1)
    assert_close(state, jobs.alone(params, 8, 1).state_dict(), atol=1e-5, rtol=0)
    assert chosen(cluster) == ("sync", [0, 1]) and "auto chose exact sync on ranks 0, 1" in cluster.log()


@pytest.mark.slow
def test_a_slow_node_is_given_back_and_the_checkpoint_resumes_under_another_choice(tmp_path):
    params = {"job": "tally", "samples": 8000, "crawls": 1, "release_after_s": 0}
    options = {"policy": "auto", "batch_size": 2, "epochs": 1}
    with Cluster(tmp_path, paced, params=params, **options) as cluster:
        assert cluster.start().exit_codes(1) == [0]
        assert cluster.last_line(1) == "Node host1 slows the job, and is given back."
        cluster.terminate(0)
        assert cluster.exit_codes(0) == [143]
        account = cluster.account()
        assert (account["released_nodes"], account["lost_nodes"]) == ([1], [])
    options |= {"params": {"samples": 8000}, "batch_size": 64}
    assert jobs.each_sample_once(next_attempt(cluster, jobs.tally, 2, **options))


@pytest.mark.slow
def test_a_slow_first_rank_is_benched_and_is_recalled_when_it_speeds_up(tmp_path):
    params = {"job": "tally", "samples": 100_000, "crawls": 0, "sample_s": 0.002}
    options = {"policy": "auto", "compression": "none", "max_anchor": 24, "batch_size": 16, "epochs": 1}
    with Cluster(tmp_path, paced, params=params, **options) as cluster:
        cluster.start()
        until(lambda: chosen(cluster) == ("cadence", [1]), cluster.logs)
        (tmp_path / "recovered").touch()
        until(lambda: chosen(cluster)[1] == [0, 1] and cluster.account()["generation"] > 2, cluster.logs, 150)
        cluster.terminate(0)
        assert cluster.exit_codes() == [143, 143]
    folder, progress = checkpoints.latest(cluster.home() / "checkpoint")
    seen, again = serialization.loads((folder / "state.safetensors").read_bytes())["replica"]["parameters"]
    assert (seen > 0).sum() == sum(end - start for start, end in progress["committed"]) and not again.any()
