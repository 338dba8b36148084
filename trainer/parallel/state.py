"""Moves the committed state: to ranks that lack it, and to and from checkpoints."""

import os
import shutil
from pathlib import Path
from typing import Any

from torch import Tensor

from .. import checkpoints
from ..errors import TrainingError
from . import serialization
from .best import Best
from .hooks import Hooks
from .net.group import Group
from .policies.base import Policy

_FILE = "state.safetensors"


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


def agree(policy: Policy, group: Group, card: dict[str, str]) -> list[dict[str, str]]:
    """Bring a new group to rank 0's state, and return each member's `card`.

    An update may have reached only some ranks before the old group broke. Those whose version is rank 0's
    keep their model and any steps of their own since; the others are sent its state.
    """
    progress = policy.progress
    # Ranks that built the same model from the same seed can spare the link a first transfer.
    holds = [progress.version, None if progress.version else policy.replica.origin]
    mine = _identity(policy) | {
        "holds": holds,
        "uncommitted": policy.uncommitted(),
        "device": group.device.type,
        "card": card,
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
    progress.tracker.recall([span for member in current for span in member["uncommitted"]])
    return [member["card"] for member in members]


def _check_fit(mine: dict[str, Any], lead: dict[str, Any], group: Group) -> None:
    if difference := _difference(mine, lead):
        raise TrainingError(
            f"Rank {group.rank} differs from rank 0: {difference}. Give every node the same code and data."
        )
    if group.spec.backend == "collective" and mine["device"] != lead["device"]:
        raise TrainingError(
            f"Rank {group.rank} trains on {mine['device']} and rank 0 on {lead['device']}, "
            "which no collective joins. Set ddp.backend to server."
        )


def checkpoint_folder() -> Path | None:
    folder = os.environ.get("GPUFLEET_CHECKPOINT_DIR")
    return Path(folder) if folder else None


def write_checkpoint(policy: Policy, error: Tensor | None, best: Best | None) -> None:
    """Write a checkpoint. `error` is the sum of the ranks' compression errors, which fits any group."""
    if top := checkpoint_folder():
        raw, progress = _snapshot(policy, error=error, best=best and vars(best)), policy.progress
        with checkpoints.writing(top, progress.step, _identity(policy) | progress.to_json()) as folder:
            (folder / _FILE).write_bytes(raw)


def resume(policy: Policy, hooks: Hooks) -> bool:
    """Load the newest complete checkpoint, and tell whether there was one to load."""
    top = checkpoint_folder()
    if top is None or (found := checkpoints.latest(top)) is None:
        return False
    folder, sealed = found
    difference = _difference(_identity(policy), sealed) if "layout" in sealed else "another program wrote it"
    if difference and hooks.starts_afresh:
        print(f"The checkpoint {folder.name} does not fit: {difference}. Training starts afresh.", flush=True)
        shutil.rmtree(folder)
        return False
    if difference:
        raise TrainingError(f"The checkpoint {folder.name} does not fit: {difference}. Submit a new job.")
    policy.progress.load(sealed)
    policy.replica.plan_schedule(policy.progress.total_steps)
    state = serialization.loads((folder / _FILE).read_bytes())
    _restore(policy, state)
    policy.feedback.commit(None if state["error"] is None else state["error"].to(policy.replica.device))
    if hooks.best and state.get("best"):
        hooks.best = Best(**state["best"])
    return True
