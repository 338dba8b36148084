"""The planner, on a live fleet of simulated cards."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from gpufleet import Client
from tests.support.browser import log_in
from tests.support.lab import Lab, gate
from tests.support.netns import Network
from tests.support.programs import needs_root, program
from tests.support.relays import relay_to

EXAMPLES = Path(__file__).parents[2] / "examples"
ALL_REDUCE = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} got {total.item()}")
dist.destroy_process_group()
"""


def assert_why_matches_the_page(lab, page, job):
    printed, placement = lab.cli("why", job).stdout, lab.cli_json("why", job)
    page.goto(f"/jobs/{job}")
    assert placement["candidates"]
    for sentence in [placement["summary"], *(one["reason"] for one in placement["candidates"])]:
        assert sentence in printed
        expect(page.locator("#placement")).to_contain_text(sentence)


def test_a_preempted_job_resumes_from_its_checkpoint_on_another_node(new_lab, browser, tmp_path):
    lab = new_lab()
    lab.add_worker("birch", "--simulate", "a100:81920")
    shutil.copytree(EXAMPLES / "script", tmp_path / "script")
    spec = {"code": "script", "command": "exec python fit.py --steps 100000", "preemptible": True}
    (tmp_path / "job.json").write_text(json.dumps(spec | {"resources": {"gpus": 1}}))
    victim = lab.cli_json("submit", tmp_path / "job.json")["id"]
    lab.wait_for(victim, lambda job: job["progress"] and job["progress"]["step"] > 3)

    urgent = lab.submit(gate(tmp_path / "go"), resources={"gpus": 1}, priority=90)
    lab.wait_for(urgent, lambda job: job["started_at"])
    waiting = lab.wait_for(victim, lambda job: job["state"] == "queued" and job["placement"]["candidates"])
    assert waiting["attempts"][0]["reason"] == "preempted"
    page = log_in(browser, lab)
    assert_why_matches_the_page(lab, page, victim)
    assert_why_matches_the_page(lab, page, urgent)

    lab.add_worker("cedar", "--simulate", "rtx-3090:24576")
    assert lab.wait_for(victim, lambda job: job["attempts"][1:])["attempts"][1]["nodes"] == ["cedar"]
    resumed_at = int(lab.printed(victim, r"from step (\d+)", attempt=2)[1])
    assert resumed_at >= lab.get(f"/jobs/{victim}/metrics", attempt=1)["items"][-1]["step"] > 3


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    """A lab whose workers each have a network of their own, with eno1 on one and eth0 on the other."""
    needs_root("make network namespaces")
    ip = program("ip", "iproute2")
    with contextlib.ExitStack() as stack:
        lab = stack.enter_context(Lab(tmp_path_factory.mktemp("lab")))
        network = lab.network = stack.enter_context(Network(2))
        for words in ("eth0 down", "eth0 name eno1 up"):
            subprocess.run([ip, "-n", network.namespaces[0], "link", "set", *words.split()], check=True)
        for host, (name, namespace) in enumerate(zip(("birch", "cedar"), network.namespaces, strict=True)):
            relay = stack.enter_context(relay_to(lab.url, namespace=namespace))
            options = ["--server", relay.url, "--address", network.address(host)]
            lab.add_worker(name, *options, prefix=[ip, "netns", "exec", namespace])
        yield lab


def test_a_bare_torchrun_spans_two_hosts_and_one_failing_part_stops_all(two_hosts, tmp_path):
    lab = two_hosts
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "train.py").write_text(ALL_REDUCE)
    run = ["run", "--nodes", 2, "--code", tmp_path / "code", "--wait", "--json", "--", "torchrun", "train.py"]
    job = json.loads(lab.cli(*run).stdout)
    assert sorted(job["attempts"][0]["nodes"]) == ["birch", "cedar"]
    for rank, node in enumerate(job["attempts"][0]["nodes"]):
        assert f"rank {rank} of 2 got 3".encode() in lab.log(job["id"], node=node)

    failed = lab.run('[ "$NODE_RANK" = 0 ] && exec sleep 600; exit 5', resources={"nodes": 2})
    assert (failed["state"], failed["exit_code"]) == ("failed", 5)
    assert failed["detail"].startswith(f"On {failed['attempts'][0]['nodes'][1]}:")


def test_an_admin_tests_a_node_and_its_link_from_its_page(two_hosts, browser):
    lab, page = two_hosts, log_in(browser, two_hosts)
    page.goto("/nodes/birch")
    lab.network.shape(1, 20)
    page.select_option("#start-link-test select", "cedar")
    page.get_by_role("button", name="Test the link").click()
    expect(page.locator("#links tbody")).to_have_count(2)
    with Client(lab.url, lab.connection.token) as client:
        found = {one.source: one for one in client.link_tests("cedar")}
        assert (found["cedar"].address, found["cedar"].interface) == (lab.network.address(0), "eno1")
        assert found["cedar"].mbit_per_s < 50 < found["birch"].mbit_per_s
        expect(page.locator("#links")).to_contain_text(found["cedar"].figures)

        assert "passed" in lab.cli("nodes", "selftest", "birch", "--only", "nvml").stdout
        expect(page.locator("#selftest")).to_contain_text("nvml")
        assert b"nvml" in lab.log(next(client.selftests("birch")).job_id)

    lab.network.firewall(0, "tcp dport 29500-29999 reject with tcp reset")
    blocked = lab.cli("nodes", "link-test", "birch", "--timeout", "3s", "--duration", "0.1s", check=False)
    assert blocked.returncode == 1 and "A firewall refused cedar" in blocked.stdout
    expect(page.locator("#links")).to_contain_text("Allow TCP from cedar to birch")
    assert page.problems == []
