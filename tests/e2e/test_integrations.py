"""submitit, Hydra and an MCP client, each from submit to results. The worker shares no folder with them."""

import asyncio
import subprocess
import sys

import pytest
from mcp import Client, StdioServerParameters

from tests.support.lab import GPUFLEET

CALLS = """
import os, signal, submitit, helper

class Counter(submitit.helpers.Checkpointable):
    count = 0
    def __call__(self):
        self.count += 1
        if self.count == 1:
            os.kill(os.getpid(), signal.SIGUSR2)
        return self.count

def where():
    return submitit.JobEnvironment().global_rank, os.environ["SLURMD_NODENAME"]

executor = submitit.AutoExecutor("logs/%j", cluster="gpufleet")
executor.update_parameters(timeout_min=5, mem_gb=1, gpufleet_job={"max_parallel": 2})
good, bad = executor.map_array(helper.inverse, [4, 0])
again = executor.submit(Counter())
executor.update_parameters(nodes=2)
spread = executor.submit(where)
print(good.result(), good.state, "inverting 4" in good.stdout())
print("ZeroDivisionError" in str(bad.exception()), bad.state)
print(again.result())
print([rank for rank, _ in spread.results()], sorted(node for _, node in spread.results()))
"""
APP = """
import pathlib, hydra
from hydra.core.hydra_config import HydraConfig

@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    area = config.side * config.shape.ratio
    pathlib.Path(HydraConfig.get().runtime.output_dir, "area").write_text(str(area))
    return 1 / area

main()
"""


@pytest.fixture(scope="module")
def lab(server):
    for name in ("birch", "cedar"):
        server.add_worker(name)
    return server


def python(lab, folder, *words):
    return subprocess.run(
        [sys.executable, *words], cwd=folder, env=lab.env, capture_output=True, text=True, timeout=400
    )


def test_submitit_gets_results_errors_requeues_and_tasks_on_two_nodes(lab, tmp_path):
    (tmp_path / "calls.py").write_text(CALLS)
    (tmp_path / "helper.py").write_text("def inverse(n):\n    print('inverting', n)\n    return 1 / n\n")
    done = python(lab, tmp_path, "calls.py")
    assert done.stdout.splitlines() == [
        "0.25 COMPLETED True",
        "True FAILED",
        "2",
        "[0, 1] ['birch', 'cedar']",
    ], done.stderr


def test_a_hydra_multirun_of_four_brings_its_folders_back_and_a_failure_is_one(lab, tmp_path):
    (tmp_path / "conf/shape").mkdir(parents=True)
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "conf/config.yaml").write_text("defaults: [shape: wide, _self_]\nside: 1\n")
    for shape, ratio in {"wide": 2, "square": 1}.items():
        (tmp_path / f"conf/shape/{shape}.yaml").write_text(f"ratio: {ratio}\n")
    words = ["app.py", "--multirun", "hydra/launcher=gpufleet", "hydra.launcher.cpus_per_task=1"]
    done = python(lab, tmp_path, *words, "side=1,5", "shape=wide,square")
    assert done.returncode == 0, done.stderr
    assert [path.read_text() for path in sorted(tmp_path.glob("multirun/*/*/*/area"))] == [
        "2",
        "1",
        "10",
        "5",
    ]
    assert [job["metrics"] for job in lab.get("/jobs", limit=4)["items"]] == [
        {"result": n} for n in (0.2, 0.1, 1, 0.5)
    ]
    failed = python(lab, tmp_path, *words, "side=0")
    assert failed.returncode and "ZeroDivisionError" in failed.stderr
    assert lab.get("/jobs", limit=1)["items"][0]["state"] == "failed"


def test_an_mcp_client_goes_from_the_fleet_to_results_and_is_held_to_its_token(lab, tmp_path):
    (tmp_path / "fit.py").write_text(
        "import gpufleet\nfor n in range(99): gpufleet.report(step=n, loss=n)\nprint('fit')"
    )
    job = {"command": "python fit.py", "code": str(tmp_path)}

    def connected(**env):
        return Client(StdioServerParameters(command=str(GPUFLEET), args=["mcp"], env=lab.env | env))

    async def work():
        async with connected() as client:

            async def call(tool, **arguments):
                answer = await client.call_tool(tool, arguments)
                assert not answer.is_error, answer.content
                return answer.structured_content

            assert [node["name"] for node in (await call("list_nodes"))["nodes"]] == ["birch", "cedar"]
            assert (await call("preview_job", job=job))["eta"]["start_p50_s"] == 0
            job_id = (await call("submit_job", job=job))["id"]
            assert (await call("wait_for_job", job_id=job_id, timeout_s=200))["state"] == "succeeded"
            assert await call("read_log", job_id=job_id) == {"lines": ["fit"]}
            points = (await call("read_metrics", job_id=job_id, points=10))["points"]
            assert (len(points), points[-1]) == (10, {"step": 98, "loss": 98})
            job_id = (await call("submit_job", job={"command": "sleep 600"}))["id"]
            await call("cancel_job", job_id=job_id)
            assert (await call("wait_for_job", job_id=job_id))["state"] == "cancelled"
        async with connected(
            GPUFLEET_TOKEN=lab.cli("tokens", "add", "look", "--read-only").stdout.strip()
        ) as client:
            assert len((await client.call_tool("list_jobs", {"limit": 2})).structured_content["jobs"]) == 2
            refused = await client.call_tool("submit_job", {"job": {"command": "true"}})
            assert refused.is_error and "can only read" in refused.content[0].text

    asyncio.run(work())
