"""The worker's readings and checks, against a real card and what torch says of it."""

import contextlib
import os
import subprocess
import sys
import uuid

import pytest

from gpufleet.wire import CardShare, Order
from tests.support.waiting import until
from worker.devices.nvidia.provider import Nvidia, visible_devices
from worker.host.readings import Host
from worker.launch import admission
from worker.supervisor import endings

HOLD = """
import sys, torch
held = torch.ones({mb} * 2**20, dtype=torch.uint8, device="cuda")
torch.cuda.synchronize()
print(torch.cuda.get_device_properties(0).uuid, torch.cuda.device_count(), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path, Nvidia())


def first_card(host, supervisors=None):
    host.devices.read(timeout_s=None)
    return host.read(supervisors or {}, {}).cards[0]


def on(card):
    return os.environ | {
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": visible_devices([card]),
    }


@contextlib.contextmanager
def holding(card, mb):
    argv = [sys.executable, "-c", HOLD.format(mb=mb)]
    with subprocess.Popen(
        argv, env=on(card), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as job:
        job.saw = job.stdout.readline().split()
        yield job


def test_a_card_reports_what_torch_sees_and_every_measure(host):
    import torch

    card = first_card(host)
    seen = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    same = next(one for one in seen if str(one.uuid) in card.uuid)
    assert (card.type, card.problem, card.simulated) == (same.name, "", False)
    assert card.vram_total_mb == pytest.approx(same.total_memory / 2**20, rel=0.03)
    if not (card.unified or card.mig_parent):
        assert 0 <= card.utilization_pct <= 100 and 0 < card.temperature_c < 110 and card.power_w > 0


def test_a_job_sees_its_own_card_alone(host):
    for card in host.devices.read(timeout_s=None).cards:
        with holding(card, 1) as job:
            assert job.saw[0] in card.uuid and job.saw[1] == "1"


def test_memory_is_seen_to_be_taken_and_given_back(host):
    before = first_card(host)
    with holding(before, 2048):
        assert 2048 <= first_card(host).vram_used_mb - before.vram_used_mb < 2048 + 1500
    until(lambda: first_card(host).vram_used_mb < before.vram_used_mb + 256)


def test_a_process_is_ours_or_foreign_or_else_marked_as_untraceable(host):
    launch = uuid.uuid4()
    with holding(first_card(host), 1024) as job:
        ours, foreign = first_card(host, {job.pid: launch}), first_card(host)
    if ours.attributed:
        assert sum(process.vram_mb for process in ours.processes if process.launch == launch) >= 1024
        holder = next(process for process in foreign.processes if process.pid == job.pid)
        assert holder.launch is None and holder.user and "python" in holder.command
    else:
        # In a container, the driver names pids of the host.
        assert not any(process.launch for process in foreign.processes)
        assert all(process.pid is None or process.vram_mb is None for process in ours.processes)


def test_a_launch_is_held_back_while_another_process_has_its_memory(host):
    card = first_card(host)
    if card.unified:
        pytest.skip("needs a GPU with memory of its own")
    wanted_mb = card.vram_total_mb - card.vram_used_mb - 1024
    share = CardShare(uuid=card.uuid, vram_mb=wanted_mb, whole=False, needs_free_mb=wanted_mb)
    order = Order.model_construct(cards=[share])
    assert admission.vram_shortfall(order, [card]) == ""
    with holding(card, 2048):
        assert "is free" in admission.vram_shortfall(order, [first_card(host)])


def test_running_out_of_the_cards_memory_is_told_from_other_failures(host):
    card = first_card(host)
    argv = [sys.executable, "-c", HOLD.format(mb=4 * card.vram_total_mb)]
    job = subprocess.run(argv, env=on(card), capture_output=True, stdin=subprocess.DEVNULL)
    assert endings.classify(job.returncode, job.stderr, host_killed=False)[0] == "cuda_out_of_memory"


def test_doctor_finds_driver_and_torch_sound(host):
    assert [check.status for check in host.devices.checks()] == ["ok", "ok"]
