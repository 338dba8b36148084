"""A checkpoint is one whole save, on every node that needs it."""

import os
import sys

import pytest

from tests.support.lab import gate
from tests.support.relays import relay_to
from tests.support.waiting import until

SHARDED = """
import os, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard, init_device_mesh

dist.init_process_group("gloo")
rank, folder = dist.get_rank(), os.environ["GPUFLEET_CHECKPOINT_DIR"] + "/step-1"
is_first = os.environ["GPUFLEET_ATTEMPT"] == "1"
local = torch.full((2,), rank + 1.0 if is_first else 0.0)
state = {"weights": DTensor.from_local(local, init_device_mesh("cpu", (2,)), [Shard(0)])}
(dcp.save if is_first else dcp.load)(state, checkpoint_id=folder)
print("weights", state["weights"].full_tensor().tolist(), flush=True)
dist.barrier()
os._exit(int(is_first and rank == 0))
"""
SAVE = """
save() { mkdir $1; for n in $(seq $2); do echo $1 > $1/$NODE_RANK-$n; done; echo {} > $1/manifest.json; }
cd $GPUFLEET_CHECKPOINT_DIR
"""


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("ash", prefix=["prlimit", "--nofile=1024:1024"])
    server.add_worker("birch")
    return server


def saved(lab, job):
    return {path.rpartition("/")[0] for path in paths_in(lab, job)}


def paths_in(lab, job):
    return [file["path"] for file in lab.cli_json("files", job, "--checkpoint")]


def test_each_node_gets_every_shard_and_its_own_where_names_clash(lab):
    script = """
        cd $GPUFLEET_CHECKPOINT_DIR; echo sees $(cat shard-* own)
        echo $GPUFLEET_ATTEMPT.$NODE_RANK | tee shard-$NODE_RANK > own
        sleep 1; [ $GPUFLEET_ATTEMPT = 3 ]"""
    job = lab.run(script, resources={"nodes": 2}, retries=2)["id"]
    for attempt, rank in ((2, 0), (2, 1), (3, 0), (3, 1)):
        was = attempt - 1
        assert lab.log(job, attempt=attempt, rank=rank).decode() == f"sees {was}.0 {was}.1 {was}.{rank}\n"


def test_torchs_distributed_checkpoint_loads_after_a_retry_though_one_node_exited_0(lab, tmp_path):
    (tmp_path / "train.py").write_text(SHARDED)
    command = f"RANK=$NODE_RANK WORLD_SIZE=2 exec {sys.executable} {tmp_path / 'train.py'}"
    job = lab.ended(lab.submit(command, resources={"nodes": 2}, retries=1), 300)
    assert (job["state"], len(job["attempts"])) == ("succeeded", 2), lab.log(job["id"])
    assert all(b"weights [1.0, 1.0, 2.0, 2.0]" in lab.log(job["id"], rank=rank) for rank in (0, 1))


def test_a_gangs_save_replaces_the_last_only_once_every_node_has_sent_its_part(lab, tmp_path):
    script = f"""{SAVE} save step-1 1; {gate(tmp_path / "second")}
        [ $NODE_RANK = 0 ] || {gate(tmp_path / "late")}; save step-2 1; rm -r step-1; sleep 600"""
    job = lab.submit(script, resources={"nodes": 2})
    until(lambda: saved(lab, job) == {"step-1", "rank-1/step-1"})
    (tmp_path / "second").touch()
    until(lambda: any("step-2" in path.read_text() for path in lab.folder.glob("*/launches/*/shipped.json")))
    assert saved(lab, job) == {"step-1", "rank-1/step-1"}
    (tmp_path / "late").touch()
    until(lambda: saved(lab, job) == {"step-2", "rank-1/step-2"})
    lab.cli("cancel", job)


def test_a_checkpoint_with_more_files_than_the_worker_may_open_arrives_whole(lab):
    job = lab.submit(f"{SAVE} save step-1 1535; sleep 600", resources={"node": "ash"})
    assert len(until(lambda: paths_in(lab, job))) == 1536
    lab.cli("cancel", job)


@pytest.mark.parametrize(
    ("harm", "is_sealed"), [("echo more >> step-2/large", False), ("rm -r step-2", True)]
)
def test_a_save_that_changes_or_vanishes_on_its_way_is_never_sealed_in_part(lab, tmp_path, harm, is_sealed):
    script = f"""{SAVE} save step-1 2; {gate(tmp_path / "second")}
        mkdir step-2; head -c 20000000 /dev/urandom > step-2/large; echo | cat step-2/large - > step-2/more
        touch step-2/manifest.json; {gate(tmp_path / "harm")}; {harm}; echo harmed; sleep 600"""
    name = f"cedar-{is_sealed}".lower()
    with relay_to(lab.url, hold_after=2**20) as relay:
        lab.add_worker(name, "--server", relay.url)
        job = lab.submit(script, resources={"node": name})
        until(lambda: saved(lab, job) == {"step-1"})
        (tmp_path / "second").touch()
        until(relay.is_holding.is_set)
        (tmp_path / "harm").touch()
        lab.printed(job, "harmed")
        relay.go_on.set()
        if is_sealed:
            until(lambda: saved(lab, job) == {"step-2"})
            assert sorted(map(len, lab.files(job, checkpoint=True).values())) == [0, 20000000, 20000001]
        else:
            until(lambda: "step-2/large (it changed while it was sent)" in lab.events(job))
            assert saved(lab, job) == {"step-1"}
        lab.cli("cancel", job)
        lab.ended(job)
    lab.cli("nodes", "cordon", name, "--reason", "its relay is gone")


def test_a_last_checkpoint_with_a_file_that_cant_be_read_does_not_replace_the_good_one(lab, tmp_path):
    deprived = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.geteuid() == 0)
    lab.add_worker("damson", prefix=deprived)
    script = f"""{SAVE} save step-1 2; {gate(tmp_path / "go")}
        rm -r step-1; mkdir step-2; echo 1 | tee step-2/a > step-2/locked; chmod 0 step-2/locked
        cd $GPUFLEET_OUTPUT_DIR; echo 1 > fine; ln -s fine link; chmod a-w .; exit 1"""
    job = lab.submit(script, resources={"node": "damson"})
    until(lambda: saved(lab, job) == {"step-1"})
    (tmp_path / "go").touch()
    assert lab.ended(job)["attempts"][0]["kept"][0]["files"] == 1
    assert "step-2/locked (Permission denied)" in lab.events(job) and saved(lab, job) == {"step-1"}
    assert set(lab.files(job)) == {"fine", "link"}


def test_a_file_that_a_checkpoint_shares_with_the_one_before_is_not_sent_again(new_lab, tmp_path):
    lab = new_lab()
    script = f"""{SAVE} mkdir step-1; cd step-1; head -c 8000000 /dev/urandom > base
        for n in $(seq 40); do head -c 100000 /dev/urandom > small-$n; done; touch manifest.json; cd ..
        {gate(tmp_path / "go")}; cp -r step-1 .new; mv .new step-2; rm -r step-1; sleep 600"""
    with relay_to(lab.url) as relay:
        lab.add_worker("ash", "--server", relay.url)
        job = lab.submit(script)
        until(lambda: saved(lab, job) == {"step-1"})
        first = relay.passed
        (tmp_path / "go").touch()
        until(lambda: saved(lab, job) == {"step-2"})
        lab.cli("cancel", job)
        assert lab.ended(job) and len(paths_in(lab, job)) == 42
        assert first > 12_000_000 and relay.passed - first < 400_000
