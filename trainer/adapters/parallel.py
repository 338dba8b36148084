"""Trains an adapter on several GPUs or nodes with the data-parallel engine. Only the adapter is sent.

python -m trainer.adapters.parallel CONFIG JOB_FILE
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

from gpufleet.ddp_spec import DdpSpec
from gpufleet.errors import UserError
from gpufleet.trainer_config import TrainerConfig

from ..errors import TrainingError


def spec_for(config: TrainerConfig, given: dict[str, Any]) -> DdpSpec:
    settings = config.settings
    shared = ("epochs", "steps", "batch_size", "seed", "max_grad_norm", "eval_every", "checkpoint_every")
    own = settings.model_dump(mode="json", include=set(shared))
    # The samples are in a mapped file already.
    own["sample_cache"] = False
    own["batch_size"] = settings.samples_per_step
    if given.get("policy", "sync") in ("sync", "auto"):
        own["max_batch_size"] = settings.samples_per_step
    return DdpSpec.model_validate(own | given)


def main() -> int:
    config = TrainerConfig.model_validate_json(Path(sys.argv[1]).read_bytes())
    spec = spec_for(config, json.loads(Path(sys.argv[2]).read_bytes()).get("ddp", {}))
    # OpenMP's threads spin while they wait, which starves the threads that exchange tensors.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    print(f"Loading {config.settings.base_model}", flush=True)
    from ..parallel.node import run_node
    from .replica import Replica

    replica = Replica(config)
    return run_node(replica.build, spec, replica.save, config.out, replica.hooks)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (TrainingError, UserError) as error:
        sys.exit(f"TrainingError: {'; '.join(str(error).splitlines())}")
