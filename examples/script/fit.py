"""Fits y = 3x by gradient descent. It runs the same on a laptop, where `report` does nothing."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

from gpufleet import report

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=50)
steps = parser.parse_args().steps

checkpoint = Path(os.environ.get("GPUFLEET_CHECKPOINT_DIR", "."), "state.json")
state = json.loads(checkpoint.read_text()) if checkpoint.exists() else {"step": 0, "slope": 0.0}
print(f"Starting from step {state['step']}")


def save_and_leave(*_: object) -> None:
    """SIGTERM comes first, and SIGKILL only after the job's grace."""
    checkpoint.write_text(json.dumps(state))
    sys.exit(143)


signal.signal(signal.SIGTERM, save_and_leave)

while state["step"] < steps:
    error = state["slope"] - 3
    state = {"step": state["step"] + 1, "slope": state["slope"] - 0.1 * error}
    report(step=state["step"], total_steps=steps, loss=error**2)
    time.sleep(0.1)

print(f"The slope is {state['slope']:.3f}")
Path(os.environ.get("GPUFLEET_OUTPUT_DIR", "."), "model.json").write_text(json.dumps(state))
