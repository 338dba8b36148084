"""A rank of a sharded base other than rank 0. A node's first rank starts its others as this program."""

import json
import os
import signal
import sys
from dataclasses import replace

from gpufleet.adapter_spec import AdapterSpec

from ...errors import format_error
from ...runtime import prepare


def follow(
    settings: AdapterSpec, local_rank: int, per_node: int, store_file: str, limit_mb: int | None
) -> int:
    """Hold a shard, and take part in rank 0's passes. Return the job's exit code."""
    # Rank 0 hears these too, and needs the others to finish its pass.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    with prepare():
        from ...parallel.node import die_with_parent
        from ...parallel.rank_info import read_rank_info
        from ..base import load_outline
        from .ranks import Ranks
        from .sharded_passes import Follower
        from .sharding import load_sharded

    if local_rank:
        die_with_parent()
    info = replace(read_rank_info(per_node), local_rank=local_rank, per_node=per_node)
    ranks = Ranks(info, settings, store_file, limit_mb)
    try:
        code = Follower(load_sharded(settings, load_outline(settings), ranks, limit_mb), ranks).follow()
    except Exception as error:
        said = format_error(error)
        ranks.report(said.splitlines()[-1].removeprefix("TrainingError: ")[:1000])
        print(said, file=sys.stderr, flush=True)
        return 1
    ranks.leave()
    ranks.end()
    return code


if __name__ == "__main__":
    settings, *rest = json.loads(sys.argv[2])
    # Leaving by the usual way would wait for collectives whose peers have gone.
    os._exit(follow(AdapterSpec(**settings), int(sys.argv[1]), *rest))
