"""The selftest on this host's cards."""

import json
import subprocess
import sys

import torch


def test_it_passes_on_every_card_and_measures_each():
    done = subprocess.run(
        [sys.executable, "-m", "trainer.selftest", "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    cards = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    assert [speed["device"] for speed in json.loads(done.stdout)["speeds"]] == cards
