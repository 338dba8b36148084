"""Real ranks are killed, frozen, cut off, stopped and replaced."""

import shutil
import signal
import socket

import pytest
import torch
from torch.testing import assert_close

from tests.support.netns import Network
from tests.support.programs import needs_root, program
from tests.support.waiting import until
from tests.trainer.parallel import jobs
from tests.trainer.parallel.cluster import Cluster, train
from trainer import checkpoints

SYNC = {"policy": "sync"}
CADENCE = {"policy": "cadence", "max_anchor": 10}
ASYNC = {"policy": "async", "backend": "server", "max_anchor": 10}
PUSH = {"backend": "server", "push": "gradients"}
ELASTIC = {"min_nodes": 2, "batch_size": 4, "epochs": 1}


def named(options):
    return "-".join(map(str, options.values()))


def fault(kind, victim=2, at=14, **more):
    return {"samples": 600, "fault": kind, "victim": victim, "at": at, **more}


def assert_went_on_without_node_2(cluster):
    assert jobs.each_sample_once(cluster.succeeds(0, 1))
    account = cluster.account()
    assert account["lost_nodes"] == [2]
    assert [rank["alive"] for rank in account["ranks"]] == [True, True, False]


@pytest.mark.parametrize(
    "options", [SYNC, SYNC | PUSH, CADENCE, CADENCE | {"backend": "server"}, ASYNC, ASYNC | PUSH], ids=named
)
def test_training_goes_on_without_a_killed_node(tmp_path, options):
    with Cluster(tmp_path, jobs.tally, 3, params=fault("kill"), **ELASTIC, **options) as cluster:
        assert_went_on_without_node_2(cluster.start())
        assert "Node host2 closed its connection" in cluster.log()


def test_sync_still_equals_one_process_after_losing_a_rank(tmp_path):
    params = fault("kill", optimizer="adamw", slow=[1])
    with Cluster(tmp_path, jobs.classifier, 3, params=params, **ELASTIC | {"epochs": 2}) as cluster:
        assert_close(
            cluster.start().succeeds(0, 1), jobs.alone(params, 12, 2).state_dict(), atol=1e-5, rtol=0
        )


@pytest.mark.slow
@pytest.mark.parametrize("options", [SYNC, ASYNC], ids=named)
def test_a_frozen_node_is_shut_out_and_is_told_so_when_it_wakes(tmp_path, options):
    with Cluster(
        tmp_path, jobs.tally, 3, params=fault("freeze"), liveness="2s", **ELASTIC, **options
    ) as cluster:
        assert_went_on_without_node_2(cluster.start())
        cluster.signal_all(2, signal.SIGCONT)
        assert cluster.exit_codes(2) == [1]
        assert cluster.last_line(2).startswith("TrainingError: This node was shut out: it was silent for 2 s")


@pytest.mark.slow
def test_a_node_that_is_cut_off_is_shut_out_and_stops_itself(tmp_path):
    needs_root("make network namespaces")
    program("ip", "iproute2")
    options = {"params": fault("pause"), "liveness": "2s", **ELASTIC, **CADENCE}
    with Network(3) as network, Cluster(tmp_path, jobs.tally, 3, network=network, **options) as cluster:
        cluster.start()
        until((tmp_path / "struck").exists, cluster.logs)
        network.cut(2)
        (tmp_path / "go on").touch()
        assert_went_on_without_node_2(cluster)
        assert cluster.exit_codes(2) == [1]
        assert "host0, was silent for 2 s" in cluster.last_line(2)


@pytest.mark.slow
@pytest.mark.parametrize("options", [SYNC, CADENCE | {"outer_optimizer": "diloco"}, ASYNC | PUSH], ids=named)
def test_a_replacement_joins_while_the_job_runs(tmp_path, options):
    params = fault("terminate", at=3, samples=4000, dawdle_until="node 3 trains")
    with Cluster(tmp_path, jobs.tally, 3, params=params, **ELASTIC, **options) as cluster:
        assert cluster.start().exit_codes(2) == [143]
        until(lambda: cluster.account()["lost_nodes"] == [2], cluster.logs)
        assert jobs.each_sample_once(cluster.start(3).succeeds(0, 1, 3))
        newcomer = cluster.account()["ranks"][-1]
        assert (newcomer["node"], newcomer["alive"]) == ("host3", True) and newcomer["share"] > 0
        assert cluster.start(4).exit_codes(4) == [0]


@pytest.mark.parametrize(
    ("options", "params", "cause"),
    [
        ({}, fault("raise"), "Node host2 failed: KeyError: 'a bug'"),
        ({"min_nodes": 3}, fault("kill"), "has died. That leaves 2, and min_nodes is 3"),
    ],
)
def test_a_job_that_cannot_do_without_a_node_ends_naming_it(tmp_path, options, params, cause):
    with Cluster(tmp_path, jobs.tally, 3, params=params, batch_size=4, **options) as cluster:
        assert cluster.start().exit_codes(0, 1) == [1, 1]
        for node in (0, 1):
            assert cluster.last_line(node).startswith("TrainingError: Node host2")
            assert cause in cluster.last_line(node)
        assert checkpoints.latest(cluster.home() / "checkpoint")[1]["version"] in (12, 13)


def test_a_node_goes_with_any_of_its_ranks(tmp_path):
    options = {"params": fault("kill rank", victim=1), "min_nodes": 1, "batch_size": 4, "epochs": 1}
    with Cluster(tmp_path, jobs.tally, 2, per_node=2, **options) as cluster:
        assert jobs.each_sample_once(cluster.start().succeeds(0))
        assert cluster.exit_codes(1) == [1]
        assert "on host1 was killed by SIGKILL" in cluster.last_line(1)


def next_attempt(cluster, build, nodes, **options):
    folder = cluster.folder / "next"
    shutil.copytree(cluster.home() / "checkpoint", folder / "host0" / "checkpoint")
    resumed, state = train(folder, build, nodes, **options)
    assert resumed.series("step")[0] > 0
    return state


def test_the_coordinators_death_ends_all_and_the_checkpoint_resumes_at_another_world_size(tmp_path):
    params, options = {"optimizer": "adamw", "samples": 600}, {"batch_size": 4, "epochs": 2}
    dying = {"params": fault("kill", victim=0) | params, "checkpoint_every": "0s", "min_nodes": 1}
    with Cluster(tmp_path, jobs.classifier, 3, **dying, **options) as cluster:
        assert cluster.start().exit_codes(1, 2) == [1, 1]
        assert cluster.last_line(1).startswith("TrainingError: The coordinator, node host0, closed")
    state = next_attempt(cluster, jobs.classifier, 2, params=params, **options)
    assert_close(state, jobs.alone(params, 12, 2).state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("options", [CADENCE, ASYNC], ids=named)
def test_sigterm_checkpoints_mid_window_and_the_next_attempt_repeats_no_sample(tmp_path, options):
    options = {"batch_size": 4, "epochs": 1, **options}
    with Cluster(tmp_path, jobs.tally, params=fault("terminate", victim=0), **options) as cluster:
        assert cluster.start().exit_codes() == [143, 143]
        assert not (cluster.home() / "output").exists()
    assert jobs.each_sample_once(next_attempt(cluster, jobs.tally, 3, params={"samples": 600}, **options))


def with_noise(params):
    built = jobs.classifier(params)
    built["model"].body.append(torch.nn.Dropout(0.3))
    return built | {"transform": lambda sample: (sample[0] + torch.randn(8), *sample[1:])}


def test_a_checkpoint_holds_the_optimizer_outer_error_and_random_state(tmp_path):
    options = {"policy": "cadence", "anchor": 3, "max_anchor": 3, "outer_optimizer": "diloco", "epochs": 2}
    options |= {"compression": "topk", "topk_ratio": 0.3, "batch_size": 16, "checkpoint_every": "0s"}
    params = {"optimizer": "adamw", "samples": 600, "norm": True}
    _, expected = train(tmp_path / "whole", with_noise, 1, params=params, **options)
    with Cluster(tmp_path, with_noise, 1, params=fault("kill", victim=0) | params, **options) as cluster:
        assert cluster.start().exit_codes() == [-signal.SIGKILL]
    assert_close(next_attempt(cluster, with_noise, 1, params=params, **options), expected, atol=0, rtol=0)

    with Cluster(tmp_path, with_noise, 1, params=params | {"samples": 599}, **options) as other:
        assert other.start().exit_codes() == [1]
        assert "does not fit: an epoch here has 599 samples, not 600" in other.last_line()


def test_a_checkpoint_holds_every_ranks_optimizer_and_resumes_at_any_size(tmp_path):
    options = {"policy": "cadence", "anchor": 3, "max_anchor": 3, "balance": False, "checkpoint_every": "0s"}
    options |= {"epochs": 1, "batch_size": 8}
    params = {"optimizer": "adamw", "samples": 300}
    _, expected = train(tmp_path / "whole", jobs.classifier, 2, params=params, **options)
    with Cluster(tmp_path, jobs.classifier, params=fault("kill", victim=0) | params, **options) as cluster:
        assert cluster.start().exit_codes() == [-signal.SIGKILL, 1]
    assert_close(
        next_attempt(cluster, jobs.classifier, 2, params=params, **options), expected, atol=0, rtol=0
    )
    for nodes in (1, 3):
        shutil.rmtree(tmp_path / "next")
        assert (
            next_attempt(cluster, jobs.classifier, nodes, params=params, **options).keys() == expected.keys()
        )


@pytest.mark.slow
def test_a_join_timeout_names_the_missing_node(tmp_path):
    with Cluster(tmp_path, jobs.classifier, 2, join_timeout="1s") as cluster:
        assert cluster.start(0).exit_codes() == [1]
        assert cluster.last_line().startswith("TrainingError: Node host1 did not join within 1 s")
        assert cluster.start(1).exit_codes(1) == [1]
        assert "Can't reach the coordinator, node host0" in cluster.last_line(1)


def test_an_elastic_job_starts_without_a_node_that_never_comes(tmp_path):
    with Cluster(tmp_path, jobs.classifier, 2, join_timeout="1s", min_nodes=1) as cluster:
        cluster.start(0).succeeds()
        assert cluster.account()["lost_nodes"] == [1]


def test_a_wrong_key_or_a_stray_connection_does_not_disturb_the_job(tmp_path):
    with Cluster(tmp_path, jobs.classifier) as cluster:
        assert cluster.start(0).start(1, GPUFLEET_ATTEMPT_KEY="last attempt's").exit_codes(1) == [1]
        assert "have different attempt keys" in cluster.last_line(1)
        with socket.create_connection(("127.0.0.1", cluster.port)) as browser:
            browser.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        cluster.start(1).succeeds()


@pytest.mark.parametrize(
    ("params", "cause"),
    [({"more_by_node": 1}, "an epoch here has 194 samples, not 193"), ({"lr": 1e38}, "Training diverged")],
)
def test_unlike_data_and_divergence_are_named_and_leave_no_model(tmp_path, params, cause):
    with Cluster(tmp_path, jobs.classifier, params=params) as cluster:
        assert cluster.start().exit_codes() == [1, 1]
        assert cause in cluster.last_line(0) and cause in cluster.last_line(1)
        assert not (cluster.home() / "output").exists()
