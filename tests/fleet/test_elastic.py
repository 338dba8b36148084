"""Data-parallel jobs as the control plane sees them."""

import json

import pytest

from tests.fleet.standins import plan
from tests.fleet.test_lifecycle import later

DDP = {"kind": "ddp", "workdir": "/lab", "resources": {"nodes": 3}}


def account(elapsed_s=10, together=250, lost=(), **more):
    times = {"compute_s": 0.6 * elapsed_s, "average_s": 0.3 * elapsed_s, "idle_s": 0.1 * elapsed_s}
    rank = {
        "node": "<i>n</i>",
        "card": "CPU",
        "samples_per_s": 100,
        "share": 0.33,
        "bytes_sent": 2048,
        **times,
    }
    speeds = {"together_samples_per_s": together, "fastest_alone_samples_per_s": 100}
    ranks = [{"rank": n, "alive": n not in lost, **rank} for n in range(3)]
    line = {"ranks": ranks, "elapsed_s": elapsed_s, "lost_nodes": lost, **speeds, **more}
    return json.dumps(line).encode() + b"\n"


@pytest.fixture
def nodes(host):
    return [host(name) for name in "abc"]


@pytest.fixture
def job(api, nodes):
    job = api.submit(None, **DDP, ddp={"entry": "m.py:build", "min_nodes": 2})
    for node in nodes:
        node.start()
    nodes[0].report(job, metrics=account())
    return job


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"ddp": {}}, "ddp.entry: is required"),
        ({"ddp": {"entry": "m.py:b", "policy": "async"}}, "ddp.backend: policy async needs a server"),
        ({"ddp": {"entry": "m.py:b", "min_nodes": 4}}, "ddp.min_nodes: is above resources.nodes"),
        ({"ddp": {"entry": "m.py:b"}, "workdir": None}, "code: is needed"),
        ({"ddp": {"entry": "m.py:b"}, "kind": None}, "kind: must be ddp"),
        (
            {"kind": "adapter", "adapter": {"base_model": "m", "dataset": "d"}, "ddp": {"steps": 1}},
            "ddp.steps: comes",
        ),
    ],
)
def test_an_invalid_combination_is_refused_at_submit(api, nodes, change, words):
    answer = api.post("/jobs", DDP | change)
    assert answer.status_code == 422 and words in answer.json()["detail"]


def test_a_job_carries_on_without_a_node_that_dies_and_gets_a_replacement(api, host, nodes, job):
    nodes[2].end(job, "exit_code", 137)
    assert nodes[0].told_to_stop(job) is None and nodes[2].start() == []
    spare = host("spare")
    plan()
    assert spare.start() == [job]
    assert (spare.orders[job]["rank"], spare.orders[job]["nodes"]) == (3, 3)
    assert spare.orders[job]["key"] == nodes[0].orders[job]["key"]
    for node in (*nodes[:2], spare):
        node.end(job)
    assert (api.job(job)["state"], len(api.job(job)["attempts"])) == ("succeeded", 1)


def test_a_silent_node_that_its_peers_shut_out_is_not_waited_for_and_is_stopped_on_its_return(
    api, nodes, job
):
    nodes[0].report(job, metrics=account() + account(20, lost=[2]))
    nodes[1].end(job)
    nodes[0].end(job)
    assert api.job(job)["state"] == "succeeded"
    assert nodes[2].told_to_stop(job) == "node_lost"


def test_a_replacement_that_is_still_starting_does_not_hold_up_or_fail_the_job(api, host, nodes, job):
    host("spare")
    nodes[2].end(job, "exit_code")
    assert api.job(job)["attempts"][0]["nodes"][-1] == "spare"
    nodes[0].end(job)
    nodes[1].end(job)
    assert api.job(job)["state"] == "succeeded"


def test_losing_the_coordinator_or_a_node_before_training_ends_the_attempt(api, nodes, job):
    nodes[0].end(job, "exit_code")
    assert [node.told_to_stop(job) for node in nodes[1:]] == ["peer_failed"] * 2
    early = api.submit(None, **DDP, ddp={"entry": "m.py:build", "min_nodes": 1})
    for node in nodes:
        node.start()
    nodes[1].end(early, "exit_code")
    assert nodes[0].told_to_stop(early) == "peer_failed"


def test_a_drain_takes_one_node_from_a_job_that_can_spare_it_and_else_stops_the_job(api, nodes, job):
    for name, stopped in (("c", [None, None, "drained"]), ("b", ["drained"] * 3)):
        api.post(f"/nodes/{name}/drain", {"reason": "fans", "deadline": "1s"})
        later(2)
        assert [node.told_to_stop(job) for node in nodes] == stopped


def test_the_page_shows_each_rank_and_says_when_one_card_would_be_quicker(api, nodes, job):
    page = api.page(f"/jobs/{job}")
    assert (
        "2.5x as fast" in page and "6 s computing, 3 s averaging, 1 s idle" in page and "<i>n</i>" not in page
    )
    nodes[0].report(job, metrics=account() + b'{"ranks": "nonsense"}\n' + account(20, together=80))
    assert "The fastest card alone would be quicker" in api.page(f"/jobs/{job}")
    assert api.job(job)["metrics"] == {}


def started(api, nodes, **ddp):
    job = api.submit(None, **DDP, ddp={"entry": "m.py:build", **ddp})
    for node in nodes:
        node.start()
    return job


def test_a_job_without_min_nodes_does_not_wait_for_a_hung_node_or_fail_with_it(api, nodes):
    job = started(api, nodes)
    nodes[0].report(job, metrics=account(lost=[2], hung_nodes=[2]))
    assert [node.told_to_stop(job) for node in nodes] == [None, None, "node_lost"]
    nodes[2].end(job, "exit_code", 137)
    nodes[1].end(job)
    nodes[0].end(job)
    assert api.job(job)["state"] == "succeeded" and "It hung" in "".join(api.events(job))


def test_a_node_that_auto_gives_back_takes_other_work_and_is_not_replaced_but_a_lost_one_is(api, host, nodes):
    job = started(api, nodes, policy="auto", min_nodes=1)
    way = {"policy": "sync", "backend": "collective", "compression": "none", "anchor": None, "ranks": [0, 1]}
    auto = way | {
        "step": 3,
        "speeds": [{"rank": 0, "samples_per_s": 100}, {"rank": 2, "samples_per_s": 4}],
        "links": [{"backend": "collective", "latency_s": 0.001, "bytes_per_s": 12.5e6}],
        "model_bytes": 125_000,
        "options": [way | {"samples_per_s": 190, "worth": 0.8}],
    }
    released = account(released_nodes=[2], auto=auto)
    nodes[0].report(job, metrics=released)
    nodes[2].end(job)
    plan()
    assert nodes[2].start() == [] and api.job(job)["attempts"][0]["parallel"]["auto"] == auto
    page = api.page(f"/jobs/{job}")
    assert "At step 3, auto chose exact sync on ranks 0, 1" in page and "4.0 on rank 2" in page
    assert "11.0 ms over the collective (100 Mbit/s)" in page

    spare = host("spare")
    nodes[1].end(job, "exit_code", 137)
    plan()
    assert (spare.start(), nodes[2].start()) == ([job], [])
    other = api.submit(resources={"node": "c"})
    assert nodes[2].start() == [other]
    nodes[0].end(job)
    spare.end(job)
    assert api.job(job)["state"] == "succeeded"


@pytest.mark.parametrize("newer", [{"policy": "auto"}, {"stall_timeout": "2m"}])
def test_an_older_worker_is_not_given_settings_that_it_would_refuse(api, nodes, newer):
    del nodes[2].facts["trainer_version"]
    nodes[2].sync()
    answer = api.post("/jobs", DDP | {"ddp": {"entry": "m.py:build", **newer}})
    assert (
        answer.status_code == 422
        and f"on c is too old for ddp.{next(iter(newer))}" in answer.json()["detail"]
    )


def test_an_elastic_command_gets_a_replacement_while_the_queue_is_empty(api, host, nodes):
    job = api.submit("python loop.py", resources={"nodes": 3}, ddp={"min_nodes": 2})
    for node in nodes:
        node.start()
    nodes[0].report(job, metrics=account())
    nodes[2].end(job, "exit_code", 137)
    spare = host("spare")
    plan()
    assert spare.start() == [job]
