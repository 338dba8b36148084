"""A child that trains over a base sharded over all cards, or two ranks on the CPU, and checks it against one.

python -m trainer.selftest.sharded DEVICE,DEVICE...
"""

import json
import os
import sys
from functools import partial
from pathlib import Path

from .children import outcome, take_stdout
from .report import Skipped


def check(devices: list[str], folder: Path) -> str:
    if devices == ["cpu"]:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif len(devices) == 1:
        raise Skipped("It needs two cards.")
    from ..adapters.base import choose_device, load_outline
    from ..adapters.job_handles import queued
    from ..adapters.starting import Resources, engine_for
    from .runs import Run
    from .training import how_near, must_equal, tiny_settings, trained_on

    usual, ranks = tiny_settings(folder), max(2, len(devices))
    whole, run = Run(folder / "whole", **usual), Run(folder / "sharded", shard=True, **usual)
    with engine_for(run.config.settings, load_outline(run.config.settings), Resources(cards=ranks)) as engine:
        engine.run(queued([run]))
    apart = must_equal(
        run.weights, trained_on(choose_device(), whole).weights, "A sharded run", "one in memory"
    )
    return f"A run over a base sharded on {ranks} ranks {how_near(apart)} one in memory."


if __name__ == "__main__":
    answers = take_stdout()
    print(json.dumps(outcome(partial(check, sys.argv[1].split(","), Path.cwd()))), file=answers)
