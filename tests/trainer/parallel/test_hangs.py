"""Real ranks hang in their loss function, while their heartbeats go on."""

from dataclasses import replace

import pytest
from torch.testing import assert_close

from gpufleet.ddp_spec import DdpSpec
from tests.support.waiting import until
from tests.trainer.parallel import jobs
from tests.trainer.parallel.cluster import Cluster
from trainer.parallel.net.coordinator import listen
from trainer.parallel.net.session import joined
from trainer.parallel.net.stalls import Pulse, is_hung
from trainer.parallel.net.watch import Hang
from trainer.parallel.rank_info import RankInfo


def hanging(folder, nodes, rank, how, job="tally", params=None, **options):
    params = {"job": job, "samples": 240, "hangs": rank, "how": how, **(params or {})}
    options = {"stall_timeout": "3s", "batch_size": 4, "epochs": 1, **options}
    return Cluster(folder, jobs.hanging, nodes, params=params, **options)


def states(cluster):
    return [rank["state"] for rank in cluster.account()["ranks"]]


def assert_stack_is_shown(cluster, rank):
    said = cluster.log().partition(f"Rank {rank} on host")[2]
    assert "made no progress for" in said and said.index(" in loss") < said.index(" in stuck_in_here")


@pytest.mark.slow
def test_of_three_nodes_one_hangs_and_the_others_commit_each_sample_once(tmp_path):
    with hanging(tmp_path, 3, 2, "in the driver", policy="cadence", max_anchor=10) as cluster:
        assert jobs.each_sample_once(cluster.start().succeeds())
        assert_stack_is_shown(cluster, 2)
        assert states(cluster)[2] == "hung" and 2 in cluster.account()["hung_nodes"]


@pytest.mark.slow
def test_of_three_ranks_on_a_node_the_first_hangs_and_sync_still_equals_one_process(tmp_path):
    params = {"optimizer": "adamw"}
    with hanging(tmp_path, 1, 0, "in Python", "classifier", params, per_node=3) as cluster:
        expected = jobs.alone(params | {"samples": 240}, 12, 1).state_dict()
        assert_close(cluster.start().succeeds(), expected, atol=1e-5, rtol=0)
        assert_stack_is_shown(cluster, 0)


@pytest.mark.slow
def test_an_elastic_job_gives_up_a_node_that_hangs_holding_the_gil(tmp_path):
    with hanging(tmp_path, 2, 1, "holding the GIL", min_nodes=1) as cluster:
        assert jobs.each_sample_once(cluster.start().succeeds(0))
        assert_stack_is_shown(cluster, 1)
        assert cluster.account()["lost_nodes"] == [1]


@pytest.mark.slow
def test_a_rank_that_was_only_slow_comes_back_and_repeats_no_sample(tmp_path):
    params = {"samples": 4000, "dawdle_until": "is back"}
    options = {"per_node": 2, "policy": "cadence", "max_anchor": 10}
    with hanging(tmp_path, 1, 1, "in Python", params=params, **options) as cluster:
        cluster.start()
        until(lambda: "goes on without rank 1" in cluster.log(), cluster.logs)
        (tmp_path / "go on").touch()
        until(lambda: cluster.account()["generation"] > 2 and states(cluster)[1] == "training", cluster.logs)
        (tmp_path / "is back").touch()
        assert jobs.each_sample_once(cluster.succeeds())


def test_a_first_rank_that_was_slow_in_the_last_batch_is_not_told_to_exit_before_it_saves(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    info, spec = RankInfo(key="the key"), DdpSpec()
    listener = listen(info)
    with joined(replace(info, port=listener.getsockname()[1]), spec, listener) as session:
        session.client.exit_code_for = pytest.fail
        session.client.tell("ready")
        session.client.next_view(after=0)
        session.coordinator._watch.hung[0] = Hang(Pulse(busy_s=40), found_s=0)
        session.coordinator.end("finished")
        assert session.coordinator._end.fields["hung"] == []


@pytest.mark.parametrize(
    ("own", "peer", "hung"),
    [
        (Pulse(busy_s=31), Pulse(waiting_s=31), True),
        (Pulse(busy_s=500), Pulse(busy_s=500), False),
        (Pulse(busy_s=500), Pulse(waiting_s=5), False),
        (Pulse(busy_s=0), Pulse(waiting_s=500), False),
        (Pulse(busy_s=200), Pulse(waiting_s=200, longest_s=50), False),
        (Pulse(busy_s=260), Pulse(waiting_s=260, longest_s=50), True),
        (Pulse(busy_s=80, is_first=True), Pulse(waiting_s=80), False),
        (Pulse(busy_s=400, is_first=True), Pulse(waiting_s=400, longest_first_s=100), False),
        (Pulse(busy_s=150, longest_first_s=100), Pulse(waiting_s=150), False),
    ],
    ids=[
        "hung",
        "all are slow at once",
        "its peer was nearly as slow",
        "writing a checkpoint",
        "long steps",
        "hung among long steps",
        "a slow first step",
        "compiling as its peer did",
        "compiling again",
    ],
)
def test_a_hang_is_told_from_slowness(own, peer, hung):
    assert is_hung(1, {0: peer, 1: own}, timeout_s=30) == hung
