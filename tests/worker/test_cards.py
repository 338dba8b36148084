"""Reading cards, through the real pynvml binding and a fake NVML library."""

import getpass
import os
import subprocess
import sys
from uuid import uuid4

import psutil
import pytest

from gpufleet.errors import UserError
from gpufleet.hostmemory import read_memory
from gpufleet.wire import CardShare, Order
from tests.support import nvml
from tests.support.nvml import card
from tests.support.waiting import until
from worker.devices.nvidia.checks import check_driver
from worker.devices.nvidia.nvml import Nvml
from worker.devices.nvidia.provider import Nvidia
from worker.devices.selection import choose_provider
from worker.host.readings import Host
from worker.launch import admission
from worker.settings import Settings


@pytest.fixture
def probe(driver, monkeypatch):
    for name, value in driver.env.items():
        monkeypatch.setenv(name, value)
    probe = Nvml(card_timeout_s=1)
    yield probe
    probe.close()


@pytest.fixture
def read_host(probe, tmp_path):
    return lambda supervisors={}: Host(tmp_path, Nvidia()).read(supervisors, {})


def test_a_healthy_card_reports_every_measure(driver, probe):
    driver.show(card(used_mb=1500))
    found = probe.read()
    [one] = found.cards
    assert (found.driver, one.uuid, one.type) == ("580.95", "GPU-0000", "NVIDIA GeForce RTX 4090")
    assert (one.vram_total_mb, one.vram_used_mb, one.utilization_pct) == (24564, 1500, 37)
    assert (one.temperature_c, one.power_w, one.power_limit_w) == (61, 212.5, 450)
    assert not one.problem and not one.unified and not one.simulated


@pytest.mark.parametrize("name", ["NVIDIA GB10", "Orin (nvgpu)"])
def test_a_unified_card_without_a_memory_call_takes_system_memory_as_its_pool(driver, read_host, name):
    driver.show(card(name, memory=nvml.NOT_SUPPORTED))
    [one] = read_host().cards
    assert one.unified
    assert one.vram_total_mb == read_memory().total_mb
    assert 0 < one.vram_used_mb < one.vram_total_mb


def test_any_other_card_without_a_memory_call_has_unknown_memory(driver, read_host):
    driver.show(card(memory=nvml.NOT_SUPPORTED))
    [one] = read_host().cards
    assert (one.unified, one.vram_total_mb, one.vram_used_mb) == (False, None, None)


def test_mig_slices_are_listed_and_their_parent_is_not(driver, probe):
    slices = [card("NVIDIA A100 MIG 3g.40gb", 40192, utilization=nvml.NOT_SUPPORTED)] * 2
    parent = card("NVIDIA A100", memory=nvml.NO_PERMISSION, utilization=nvml.NOT_SUPPORTED)
    driver.show({**parent, "mig": 1, "slices": slices}, card())
    cards = {one.uuid: one for one in probe.read().cards}
    assert list(cards) == ["MIG-0-0", "MIG-0-1", "GPU-0001"]
    assert [one.vram_total_mb for one in cards.values()] == [40192, 40192, 24564]
    assert cards["MIG-0-1"].mig_parent == "GPU-0000"
    assert cards["GPU-0001"].index == 1
    assert len({one.index for one in cards.values()}) == 3


def test_a_card_in_mig_mode_with_no_slices_takes_no_jobs(driver, probe):
    driver.show(card(mig=1))
    assert "no slices" in probe.read().cards[0].problem


@pytest.mark.parametrize("failure", [nvml.NOT_SUPPORTED, nvml.NO_PERMISSION, nvml.UNKNOWN, "!4242"])
def test_any_one_field_may_fail_without_losing_the_rest(driver, probe, failure):
    lost_with = {
        "name": {"type"},
        "uuid": {"uuid"},
        "memory": {"vram_total_mb", "vram_used_mb"},
        "utilization": {"utilization_pct"},
        "temperature": {"temperature_c"},
        "power": {"power_w"},
        "power_limit": {"power_limit_w"},
        "processes": {"attributed"},
    }
    driver.show(card())
    whole = probe.read().cards[0].model_dump()
    for query, fields in lost_with.items():
        driver.show({**card(), query: failure})
        reading = probe.read().cards[0].model_dump()
        assert {name for name in whole if reading[name] != whole[name]} == fields


def test_a_process_of_unknown_size_leaves_the_cards_totals_to_go_by(driver, read_host):
    driver.show(card(used_mb=9000, processes=f"{os.getpid()} {2**64 - 1}"))
    [one] = read_host().cards
    assert (one.vram_used_mb, one.attributed) == (9000, False)
    assert [(process.pid, process.vram_mb) for process in one.processes] == [(os.getpid(), None)]


def test_a_pid_of_another_namespace_is_dropped_so_that_nothing_can_signal_it(driver, read_host):
    driver.show(card(held=[(2**22 + 7, 8000)]))
    [one] = read_host().cards
    assert not one.attributed
    assert [(process.pid, process.vram_mb) for process in one.processes] == [(None, 8000)]


def test_processes_are_ours_by_launch_or_foreign_by_user_and_command(driver, read_host, tmp_path):
    (tmp_path / "serve.py").write_text("input()")
    command = [sys.executable, tmp_path / "serve.py", "--api-key", "hunter2"]
    launch = uuid4()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        driver.show(card(held=[(child.pid, 2000)]))
        [foreign] = read_host().cards[0].processes
        [ours] = read_host({os.getpid(): launch}).cards[0].processes
    assert (foreign.launch, foreign.user) == (None, getpass.getuser())
    assert foreign.command.endswith(" serve.py")
    assert (ours.launch, ours.vram_mb) == (launch, 2000)


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"handle": nvml.GPU_IS_LOST}, "fallen off the bus"),
        ({"memory": nvml.GPU_IS_LOST}, "fallen off the bus"),
        ({"memory": "!hang"}, "hangs"),
        ({"temperature": "!crash"}, "crashes"),
        ({"ecc": 2}, "2 uncorrected memory errors"),
    ],
)
def test_one_bad_card_of_four_is_unhealthy_and_the_others_go_on(driver, probe, answers, words):
    driver.show(card(), card(**answers), card(), card())
    for _ in range(2):
        cards = probe.read().cards
        assert [one.index for one in cards] == [0, 1, 2, 3]
        assert [bool(one.problem) for one in cards] == [False, True, False, False]
        assert words in cards[1].problem
        assert cards[3].vram_total_mb == 24564


def test_a_reading_of_the_host_does_not_wait_for_a_card_that_hangs(driver, probe, tmp_path):
    driver.show(card(), card())
    host = Host(tmp_path, Nvidia())
    driver.show(card(), card(memory="!hang"))
    # Were this to wait for the probe, it would have the probe's verdict.
    assert [one.problem for one in host.read({}, {}).cards] == ["", ""]
    until(lambda: "hangs" in host.read({}, {}).cards[1].problem)


def test_a_driver_mismatch_is_a_problem_and_not_a_host_without_cards(driver, read_host, probe):
    driver.show(card(), init=nvml.MISMATCH)
    reading = read_host()
    assert reading.cards is None
    assert "mismatch" in reading.problem
    check = check_driver(probe.read())
    assert (check.status, "Reboot" in check.fix) == ("fail", True)


def test_a_host_with_no_driver_has_no_cards_and_no_problem(driver, read_host):
    driver.show(init="!9")
    reading = read_host()
    assert (reading.cards, reading.problem) == ([], "")


def names_for_cuda(probe):
    return [one.visible_as for one in probe.read().cards if not one.problem]


def test_cards_are_named_by_their_place_in_bus_order(driver, probe):
    driver.show(card(bus=0x81), card(bus=0x17), card(bus=0x3B, ecc=2))
    assert names_for_cuda(probe) == ["2", "0"]


@pytest.mark.parametrize(
    "first",
    [
        card(handle=nvml.GPU_IS_LOST),
        card(handle=nvml.NO_PERMISSION),
        card(memory=nvml.GPU_IS_LOST),
        card(memory="!crash"),
        card(mig=1),
        card(mig=1, slices=[card("NVIDIA A100 MIG 3g.40gb", 40192)]),
    ],
)
def test_beside_a_card_that_cuda_may_not_count_the_others_are_named_by_uuid(driver, probe, first):
    driver.show(first, card(), card())
    assert names_for_cuda(probe)[-2:] == ["GPU-0001", "GPU-0002"]


@pytest.mark.parametrize(
    ("listing", "offered"),
    [("2, 0", {"GPU-0000": "0", "GPU-0002": "2"}), ("GPU-0001,7", {"GPU-0001": "1"}), ("", {}), ("-1", {})],
)
def test_a_worker_offers_only_the_cards_of_its_own_cuda_visible_devices(
    driver, probe, monkeypatch, tmp_path, listing, offered
):
    driver.show(card(), card(), card())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", listing)
    found = choose_provider(tmp_path, Settings()).read()
    assert {one.uuid: one.visible_as for one in found.cards} == offered
    assert len(found.withheld) == 3 - len(offered)


def test_a_withheld_card_stays_so_when_it_moves_to_a_chosen_index(driver, probe, tmp_path):
    driver.show(card(), card())
    devices = choose_provider(tmp_path, Settings(cards="0"))
    assert [one.uuid for one in devices.read().cards] == ["GPU-0000"]
    driver.show(card(uuid="GPU-0001"))
    assert devices.read(timeout_s=None).cards == []
    with pytest.raises(UserError, match="'first' is not a card's index or UUID"):
        choose_provider(tmp_path, Settings(cards="first"))


def test_what_the_driver_keeps_for_itself_is_not_free(driver, probe):
    driver.show(card(used_mb=4000, reserved=564 * nvml.MIB))
    share = CardShare(uuid="GPU-0000", vram_mb=20480, whole=False, needs_free_mb=20480)
    assert "19.5 GiB is free" in admission.vram_shortfall(
        Order.model_construct(cards=[share]), probe.read().cards
    )


def test_nvml_is_closed_between_readings_while_a_card_needs_a_reset(driver, probe):
    def children():
        return set(psutil.Process().children()) - before

    before = set(psutil.Process().children())
    driver.show(card(), card())
    probe.read()
    assert children()
    driver.show(card(), card(memory="!16"))
    for _ in range(2):
        assert ["--gpu-reset" in one.problem for one in probe.read().cards] == [False, True]
        until(lambda: not children())
