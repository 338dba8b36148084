"""Trying torch on each card. A stand-in for torch plays the cards, as these tests have none."""

import pytest

from gpufleet.wire import CardReading
from tests.support.waiting import until
from worker.devices.base import Cards
from worker.devices.nvidia import checks, kernel_probe
from worker.devices.nvidia.kernel_probe import KernelProbe

TORCH = """
import os, signal, types
__version__, version = "2.13.0+cu130", types.SimpleNamespace(cuda="13.0")

class Tensor:
    grad = property(lambda self: self)
    __matmul__ = sum = backward = lambda self, *_: self
    def item(self):
        return 0 if os.environ["CUDA_VISIBLE_DEVICES"] == "wrong" else 8192

def ones(*_, **__):
    card = os.environ["CUDA_VISIBLE_DEVICES"]
    if card == "crashing":
        os.kill(os.getpid(), signal.SIGSEGV)
    if card in ERRORS:
        raise RuntimeError(ERRORS[card] + "\\nMore words.")
    return Tensor()
"""
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def install(tmp_path, monkeypatch):
    (tmp_path / "site/torch").mkdir(parents=True)
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(
        "worker.settings._ENVIRONMENT", {"PYTHONPATH": str(tmp_path / "site"), "PYTHONDONTWRITEBYTECODE": "1"}
    )
    monkeypatch.setattr(kernel_probe, "_setup", lambda _: (tmp_path / "site/torch/__init__.py").read_text())
    return lambda text=TORCH, **errors: (tmp_path / "site/torch/__init__.py").write_text(
        f"ERRORS = {errors}\n{text}"
    )


def host(*uuids, used_mb=0):
    memory = {"vram_total_mb": 16000, "vram_used_mb": used_mb}
    cards = [
        CardReading(
            uuid=uuid, index=index, compute_capability=(7, 0) if uuid == "volta" else (8, 6), **memory
        )
        for index, uuid in enumerate(uuids)
    ]
    return Cards(cards, "580.95")


def test_each_card_has_its_own_verdict_and_the_remedy_fits_them_all(install):
    install(volta=NO_KERNEL, busy="CUDA error: out of memory")
    found = host("volta", "crashing", "sound", "wrong", "busy")
    tried = KernelProbe().run(found)
    assert {uuid: why.partition("there: ")[2] for uuid, why in tried.cards.items()} == {
        "volta": NO_KERNEL,
        "crashing": "it crashes on a kernel",
        "wrong": "a product of matrices came out wrong",
    }
    assert tried.untried == ["busy"]
    check = checks.check_torch(tried, found)
    assert check.status == "fail" and "card 0: torch 2.13.0+cu130" in check.found
    assert "--torch-backend cu126" in check.fix


def test_a_mended_install_is_noticed_and_a_restart_keeps_the_verdicts(install, tmp_path):
    install(volta=NO_KERNEL)
    found, probe = host("volta", "sound"), KernelProbe(tmp_path / "kernels.json")
    assert probe.status(found).untried == ["volta", "sound"]
    until(lambda: list(probe.status(found).cards) == ["volta"])
    install("raise OSError('libcudnn.so.9: cannot open shared object file')")
    until(lambda: "libcudnn.so.9" in probe.status(found).problem)
    install()
    until(lambda: (now := probe.status(found)).torch and not (now.cards or now.untried or now.problem))
    until(lambda: "libcudnn" not in (tmp_path / "kernels.json").read_text())
    assert KernelProbe(tmp_path / "kernels.json").status(found) == probe.status(found)


def test_a_nearly_full_card_is_left_to_its_job(install):
    install(volta=NO_KERNEL)
    tried = KernelProbe().run(host("volta", used_mb=15500))
    assert (tried.cards, tried.untried) == ({}, ["volta"])
