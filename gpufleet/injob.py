"""What a job's own code may call. Off the fleet it does nothing, so a script runs the same on a laptop."""

import json
import os


def report(**metrics: float) -> None:
    """Record one point of metrics, such as `report(step=5, total_steps=100, loss=1.9)`.

    `step` and `total_steps` drive the progress bar and the ETA; the other values are charted.
    """
    path = os.environ.get("GPUFLEET_METRICS_FILE")
    if path:
        with open(path, "a", encoding="utf-8") as file:
            # `default` takes care of tensors and numpy scalars.
            file.write(json.dumps(metrics, default=float) + "\n")
