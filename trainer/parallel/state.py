"""Moves the committed state: to ranks that lack it, and to and from checkpoints."""

import math
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import checkpoints
from ..errors import TrainingError
from . import serialization
from .best import Best
from .hooks import Hooks
from .net.channel import REVISION
from .net.frames import no_bytes
from .net.group import Group
from .policies.base import Policy

_FILE = "state.safetensors"
_OPTIMIZER_FILE = "optimizer-{}.safetensors"
# A stopping job is killed after its grace, so its checkpoint goes without the optimizers that come later.
_STOP_WAIT_S = 10
_POLL_S = 0.01

SavedOptimizers = Mapping[int, Path]
"""A checkpoint's optimizers of the ranks other than rank 0. Only one at a time is ever in rank 0's RAM."""


def _snapshot(policy: Policy, **more: object) -> bytes:
    with policy.committed():
        if not policy.replica.is_finite():
            raise TrainingError(
                f"Training diverged by step {policy.progress.step}: its parameters are not finite. "
                "Lower the learning rate, or set max_grad_norm."
            )
        return serialization.dumps({"replica": policy.replica.state(), "policy": policy.state(), **more})


def _restore(policy: Policy, state: dict[str, Any]) -> None:
    policy.replica.load(state["replica"])
    policy.load(state["policy"])


def _identity(policy: Policy) -> dict[str, Any]:
    return {"layout": policy.replica.layout(), "samples": policy.progress.samples}


def _difference(mine: dict[str, Any], other: dict[str, Any]) -> str | None:
    if mine["samples"] != other["samples"]:
        return f"an epoch here has {mine['samples']} samples, not {other['samples']}"
    if mine["layout"] != other["layout"]:
        return "the model here has other parameters or buffers"
    return None


def agree(policy: Policy, group: Group, card: dict[str, str], saved: SavedOptimizers) -> list[dict[str, str]]:
    """Bring a new group to rank 0's state, and return each member's `card`.

    An update may have reached only some ranks before the old group broke. Those whose version is rank 0's
    keep their model and any steps of their own since; the others are sent its state.
    On rank 0, `saved` holds the optimizers of a checkpoint that has just been loaded.
    """
    progress = policy.progress
    # Ranks that built the same model from the same seed can spare the link a first transfer.
    holds = [progress.version, None if progress.version else policy.replica.origin]
    mine = _identity(policy) | {
        "holds": holds,
        "uncommitted": policy.uncommitted(),
        "device": group.device.type,
        "card": card,
        "own_steps": policy.replica.own_steps,
        "has_saved": bool(saved),
        "progress": progress.to_json() if group.rank == 0 else None,
    }
    members = group.gather(mine)
    lead = members[0]
    _check_fit(mine, lead, group)
    current = [member for member in members if member["holds"] == lead["holds"]]
    wanted, received = holds != lead["holds"], None
    if len(current) < len(members):
        payload = serialization.as_tensor(_snapshot(policy)) if group.rank == 0 else None
        received = group.request("hand over", payload, wanted=wanted).payload
    progress.load(lead["progress"])
    policy.replica.plan_schedule(progress.total_steps)
    if wanted and received is not None:
        _restore(policy, serialization.loads(received.numpy().tobytes()))
        policy.replica.origin = lead["holds"][1]
    if group.view.revision >= REVISION:
        if lead["has_saved"]:
            _hand_out(policy, group, saved)
        if not policy.has_own_optimizer and (lead["has_saved"] or any(one["own_steps"] for one in members)):
            _unify_optimizers(policy, group)
    progress.tracker.recall([span for member in current for span in member["uncommitted"]])
    return [member["card"] for member in members]


def _hand_out(policy: Policy, group: Group, saved: SavedOptimizers) -> None:
    """Give each rank its optimizer from the checkpoint. A new rank takes a spare one, or keeps rank 0's."""
    spare = [rank for rank in sorted(saved) if rank not in group.members]
    new = [rank for rank in group.members[1:] if rank not in saved]
    sources = {rank: rank for rank in group.members if rank in saved} | dict(zip(new, spare, strict=False))
    for rank in group.gather(list(sources))[0]:
        payload = serialization.as_tensor(saved[sources[rank]].read_bytes()) if group.rank == 0 else None
        reply = group.request("hand over", payload, wanted=group.rank == rank)
        if group.rank == rank:
            policy.replica.load_optimizer(serialization.loads(reply.payload.numpy().tobytes()))


def _unify_optimizers(policy: Policy, group: Group) -> None:
    """Give all ranks the optimizer that has taken the most steps. Under `sync`, unlike ones would diverge."""
    replica, steps = policy.replica, group.gather(policy.replica.own_steps)
    source = group.members[steps.index(max(steps))]
    if len(steps) > 1:
        raw = serialization.dumps(replica.optimizer_state()) if group.rank == source else None
        payload = serialization.as_tensor(raw) if raw else None
        reply = group.request("hand over", payload, source=source, wanted=group.rank != source)
        if group.rank != source:
            replica.load_optimizer(serialization.loads(reply.payload.numpy().tobytes()))
    replica.own_steps = 0


def _keeps_all_optimizers(policy: Policy, group: Group) -> bool:
    return policy.has_own_optimizer and group.view.revision >= REVISION


def send_optimizer(policy: Policy, group: Group) -> None:
    """Send this rank's own optimizer for a checkpoint, once `fetch_optimizers` asks for it."""
    if _keeps_all_optimizers(policy, group):
        group.take(f"turn of {group.rank}")
        own = serialization.dumps(policy.replica.optimizer_state())
        group.put(f"optimizer of {group.rank}", serialization.as_tensor(own))


def fetch_optimizers(policy: Policy, group: Group, stopping: bool) -> Iterator[tuple[int, bytes]]:
    """Yield the other ranks with their own optimizers, asking for one at a time."""
    deadline_s = time.monotonic() + (_STOP_WAIT_S if stopping else math.inf)
    for rank in group.members[1:] if _keeps_all_optimizers(policy, group) else ():
        group.put(f"turn of {rank}", no_bytes())
        while (payload := group.take(f"optimizer of {rank}", waits=not stopping)) is None:
            if time.monotonic() > deadline_s:
                print(f"The optimizers from rank {rank} on come too late for the checkpoint.", flush=True)
                return
            time.sleep(_POLL_S)
        yield rank, payload.numpy().tobytes()


def _check_fit(mine: dict[str, Any], lead: dict[str, Any], group: Group) -> None:
    is_auto = group.client.spec.leaves_open("backend")
    if difference := _difference(mine, lead):
        raise TrainingError(
            f"Rank {group.rank} differs from rank 0: {difference}. Give every node the same code and data."
        )
    if group.spec.backend == "collective" and not is_auto and mine["device"] != lead["device"]:
        raise TrainingError(
            f"Rank {group.rank} trains on {mine['device']} and rank 0 on {lead['device']}, "
            "which no collective joins. Set ddp.backend to server."
        )


def checkpoint_folder() -> Path | None:
    folder = os.environ.get("GPUFLEET_CHECKPOINT_DIR")
    return Path(folder) if folder else None


def write_checkpoint(
    policy: Policy, error: Tensor | None, best: Best | None, others: Iterable[tuple[int, bytes]]
) -> None:
    """Write a checkpoint. `error` is the sum of the ranks' compression errors, which fits any group."""
    if top := checkpoint_folder():
        raw, progress = _snapshot(policy, error=error, best=best and vars(best)), policy.progress
        with checkpoints.writing(top, progress.step, _identity(policy) | progress.to_json()) as folder:
            (folder / _FILE).write_bytes(raw)
            for rank, optimizer in others:
                (folder / _OPTIMIZER_FILE.format(rank)).write_bytes(optimizer)


def resume(policy: Policy, hooks: Hooks) -> SavedOptimizers | None:
    """Load the newest complete checkpoint. Return its other ranks' optimizers, or None if there is none."""
    top = checkpoint_folder()
    if top is None or (found := checkpoints.latest(top)) is None:
        return None
    folder, sealed = found
    difference = _difference(_identity(policy), sealed) if "layout" in sealed else "another program wrote it"
    if difference and hooks.starts_afresh:
        print(f"The checkpoint {folder.name} does not fit: {difference}. Training starts afresh.", flush=True)
        shutil.rmtree(folder)
        return None
    if difference:
        raise TrainingError(f"The checkpoint {folder.name} does not fit: {difference}. Submit a new job.")
    policy.progress.load(sealed)
    policy.replica.plan_schedule(policy.progress.total_steps)
    state = serialization.loads((folder / _FILE).read_bytes())
    _restore(policy, state)
    policy.feedback.commit(None if state["error"] is None else state["error"].to(policy.replica.device))
    if hooks.best and state.get("best"):
        hooks.best = Best(**state["best"])
    paths = folder.glob(_OPTIMIZER_FILE.format("*"))
    others = {int(path.stem.rpartition("-")[2]): path for path in paths}
    if others and not policy.replica.own_steps:
        # Rank 0 was given no work, so its optimizer has learned nothing.
        policy.replica.load_optimizer(serialization.loads(others[min(others)].read_bytes()))
    return others
