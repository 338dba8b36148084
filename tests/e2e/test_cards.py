"""A real worker on a driver whose answers the test decides."""

from importlib.metadata import version

import pytest

from tests.support.lab import gate
from tests.support.nvml import GPU_IS_LOST, MISMATCH, card
from tests.support.waiting import alive, until

SHOW = 'echo "$CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER"'
HOLD = 'echo "pid $$"; exec sleep 600'


@pytest.fixture
def node(server, driver, tmp_path):
    """Starts a worker on the given cards, and returns a maker of resources pinned to it."""
    name = f"n{len(server.workers)}"

    def start(*cards, options=(), with_torch=False):
        driver.show(*cards)
        # A worker tries torch on its cards, and the real one takes seconds to import.
        (tmp_path / "torch.py").write_text("raise ImportError('left out')")
        env = driver.env | ({} if with_torch else {"PYTHONPATH": str(tmp_path)})
        server.add_worker(name, "--cpus", 8, *options, env=env)
        return lambda **resources: {"resources": {"node": name, **resources}}

    start.name = name
    yield start
    for job in server.get("/jobs", state=["queued", "running"])["items"]:
        server.post(f"/jobs/{job['id']}/cancel")
    server.workers[name].kill()


def test_a_job_gets_the_faster_card_by_index_whatever_its_env_says(server, node):
    on = node(card("NVIDIA GeForce GTX 1080 Ti", 11264), card())
    job = server.run(
        SHOW, env={"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, **on(gpus=1)
    )
    assert job["log"] == "1 PCI_BUS_ID\n"
    assert "so yours is ignored" in server.events(job["id"])
    assert server.run(SHOW, **on())["log"] == " PCI_BUS_ID\n"


def test_a_job_on_a_mig_slice_gets_its_uuid(server, node):
    slices = [card("NVIDIA A100 MIG 3g.40gb", 40192), card("NVIDIA A100 MIG 1g.10gb", 9728)]
    on = node(card("NVIDIA A100-SXM4-80GB", mig=1, slices=slices))
    assert server.run(SHOW, **on(vram="20GiB"))["log"] == "MIG-0-0 PCI_BUS_ID\n"


def test_a_job_over_its_share_is_flagged_and_stopped_only_once_it_endangers_a_neighbour(
    server, node, driver, tmp_path
):
    on = node(card())
    greedy = server.submit(HOLD, **on(vram="4GiB"))
    modest = server.submit(f'echo "pid $$"; {gate(tmp_path / "go")}', **on(vram="12GiB"))
    first, second = (int(server.printed(job, r"pid (\d+)")[1]) for job in (greedy, modest))

    driver.show(card(held=[(first, 6144), (second, 2048)]))
    until(lambda: "over its share of 4 GiB" in server.events(greedy))
    assert alive(first)
    holders = {p["job_id"]: p["vram_mb"] for p in server.node(node.name)["gpus"][0]["processes"]}
    assert holders == {greedy: 6144, modest: 2048}

    driver.show(card(held=[(first, 16384), (second, 2048)]))
    stopped = server.ended(greedy)
    assert (stopped["reason"], stopped["attempts"][0]["peak_vram_mb"]) == ("vram_overrun", 16384)
    (tmp_path / "go").touch()
    assert server.ended(modest)["state"] == "succeeded"


def test_a_card_that_fills_between_placement_and_launch_hands_the_job_back(server, node, driver):
    on, worker = node(card(), options=["--memory-wait", "0.5s"]), server.workers[node.name]
    holder = server.server.popen.pid
    worker.kill()
    job = server.submit("echo ran", **on(vram="16GiB"))
    server.wait_for(job, lambda job: job["attempts"])
    driver.show(card(held=[(holder, 20000)]))
    worker.start()
    back = server.wait_for(job, lambda job: job["state"] == "queued")
    assert back["attempts"][0]["reason"] == "handed_back"
    assert f"pid {holder}" in back["attempts"][0]["detail"]
    assert "at no cost in retries" in server.events(job)
    assert alive(holder)


def test_a_lost_card_and_then_a_driver_mismatch_leave_the_running_job_alone(server, node, driver, tmp_path):
    on = node(card(), card())
    job = server.submit(f"echo started; {gate(tmp_path / 'go')}", **on(gpus=1))
    server.printed(job, "started")
    driver.show(card(), card(handle=GPU_IS_LOST))
    until(lambda: [gpu["healthy"] for gpu in server.node(node.name)["gpus"]] == [True, False])

    server.workers[node.name].kill()
    driver.show(init=MISMATCH)
    server.workers[node.name].start()
    until(lambda: server.node(node.name)["state"] == "unhealthy")
    assert len(server.node(node.name)["gpus"]) == 2
    (tmp_path / "go").touch()
    assert server.ended(job)["state"] == "succeeded"


def test_a_job_that_a_lost_card_moves_to_anothers_is_stopped_and_later_ones_get_uuids(server, node, driver):
    on = node(*(card(total_mb=mb, capability="7.0") for mb in (8000, 40000, 8000)), with_torch=True)
    job = server.submit(f"{SHOW}; {HOLD}", **on(vram="30GiB"))
    pid = int(server.printed(job, r"1 PCI_BUS_ID\npid (\d+)")[1])
    if version("torch").endswith(
        "+cpu"
    ):  # The real torch is tried on the cards, and says why it can't use them.
        shown = until(lambda: (shown := server.node(node.name))["training_remedy"] and shown)
        assert "not compiled with CUDA" in shown["gpus"][1]["training_problem"]
        assert shown["training_remedy"] in " ".join(server.cli("nodes").stderr.split())

    driver.show(card(handle=GPU_IS_LOST), card(total_mb=40000), card(held=[(pid, 500)]))
    assert "card 2, which is not its own" in server.ended(job)["attempts"][0]["detail"]
    assert server.run(SHOW, **on(vram="30GiB"))["log"] == "GPU-0001 PCI_BUS_ID\n"
