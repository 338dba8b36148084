"""Runs one node of an adapter job whose base is sharded over its cards.

python -m trainer.adapters.sharded CONFIG
"""

import os
import signal
import sys
from pathlib import Path

from gpufleet.errors import UserError
from gpufleet.trainer_config import TrainerConfig

from ..errors import TrainingError, format_error
from ..runtime import prepare
from .job_handles import LocalHandle, queued


def main() -> int:
    config = TrainerConfig.model_validate_json(Path(sys.argv[1]).read_bytes())
    handle, settings = LocalHandle(config), config.settings
    print(f"Loading {settings.base_model}", flush=True)
    with prepare():
        from ..parallel.rank_info import read_rank_info, visible_cards
        from .base import choose_device, load_outline
        from .offload.follower import follow
        from .screening import passes_screening
        from .starting import Resources, engine_for

    if (info := read_rank_info(len(visible_cards()))).node:
        ram_mb = config.ram_mb and config.ram_mb // info.per_node
        return follow(
            settings, 0, info.per_node, "", config.vram_mb if choose_device().type == "cuda" else ram_mb
        )
    outline = load_outline(settings)
    outline.check(settings)
    # The other nodes wait only so long to join, so the data is tokenised after that.
    if info.nodes == 1 and not passes_screening(handle, outline):
        return handle.exit_code or 1
    with engine_for(settings, outline, Resources(config.vram_mb, config.ram_mb)) as engine:
        signal.signal(signal.SIGTERM, lambda *_: handle.stop.set())
        engine.run(queued([handle]))
    return engine.exit_code


if __name__ == "__main__":
    try:
        code = main()
    except (TrainingError, UserError) as error:
        print(format_error(error), file=sys.stderr)
        code = 1
    sys.stdout.flush()
    # Leaving by the usual way would wait for collectives whose peers have gone.
    os._exit(code)
