"""The strategies that the engine's loop runs: what a rank does between two boundaries."""

from gpufleet.ddp_spec import DdpSpec

from .base import Policy
from .local import Async, Cadence
from .push import AsyncPush, SyncPush
from .sync import Sync


def policy_for(spec: DdpSpec) -> type[Policy]:
    # `auto` is sync until it has chosen.
    if spec.policy in ("sync", "auto"):
        return SyncPush if spec.push else Sync
    if spec.policy == "async":
        return AsyncPush if spec.push else Async
    return Cadence
