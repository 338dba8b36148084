"""With a stand-in for NVIDIA's control program, which notes how it is called."""

import pytest

from gpufleet.errors import UserError
from gpufleet.wire import CardReading, CardShare, Order
from worker import settings
from worker.devices.nvidia import mps
from worker.settings import Settings

CONTROL = """#!/bin/sh
cd "$CUDA_MPS_PIPE_DIRECTORY" || exit 2
[ "$1" = -d ] && echo "$CUDA_DEVICE_ORDER" >> started
[ -e started ]
"""
CARD = CardReading(uuid="GPU-1", index=1)


def order(whole):
    return Order.model_construct(cards=[CardShare(uuid="GPU-1", vram_mb=8192, whole=whole, needs_free_mb=0)])


def test_shares_are_capped_under_one_daemon_and_whole_cards_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(settings._ENVIRONMENT, "PATH", str(tmp_path))
    with pytest.raises(UserError, match="comes with the driver"):
        mps.check(Settings())
    (tmp_path / mps.CONTROL).write_text(CONTROL)
    (tmp_path / mps.CONTROL).chmod(0o755)
    assert mps.environment(tmp_path, order(whole=True), [CARD]) == {}
    for _ in range(2):
        env = mps.environment(tmp_path, order(whole=False), [CARD])
        assert env["CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"] == "GPU-1=8192M"
    assert (tmp_path / "mps" / "started").read_text() == "PCI_BUS_ID\n"
