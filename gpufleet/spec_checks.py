"""Checks that a job's settings go together. `JobSpec` checks each one by itself."""

import re
from typing import TYPE_CHECKING

from gpufleet import kind_rules
from gpufleet.errors import InvalidField
from gpufleet.resources_spec import Resources

if TYPE_CHECKING:
    from gpufleet.spec import JobSpec

OF_A_HOLD = (
    "name",
    "project",
    "kind",
    "resources",
    "priority",
    "time_limit",
    "after",
    "after_any",
    "start_at",
    "wait_for_hardware",
    "notify",
    "notify_on",
)
_OF_A_TEST = {"name", "project", "kind", "env", "priority", "time_limit", "notify", "notify_on"}
_SET_BY_THE_ADAPTER = (
    "entry",
    "params",
    "epochs",
    "steps",
    "batch_size",
    "seed",
    "max_grad_norm",
    "eval_every",
    "checkpoint_every",
    "push",
)


def check(spec: "JobSpec") -> None:
    """Raise `InvalidField` for the first setting that does not go with the others."""
    if spec.kind != "adapter" and spec.adapter:
        raise InvalidField(("kind", "must be adapter for a job with adapter settings"))
    kind_rules.check(spec)
    if of_its_kind := _OF_KINDS.get(spec.kind):
        of_its_kind(spec)
    _check_surroundings(spec)
    _check_outputs(spec)
    if spec.slurm and (not isinstance(spec.command, str) or spec.ddp or spec.image):
        raise InvalidField(("slurm", "needs a script as the command, with no ddp settings or image"))
    for key in ("max_parallel", "goal"):
        if getattr(spec, key) and not spec.sweep:
            raise InvalidField((key, "is for a sweep; add one, or remove it"))
    if spec.min_nodes and spec.min_nodes > (spec.resources or Resources()).nodes:
        raise InvalidField(("ddp.min_nodes", "is above resources.nodes; lower it, or ask for more nodes"))
    if spec.early_stopping and not (spec.sweep and spec.adapter and spec.adapter.validation != 0):
        raise InvalidField(("early_stopping", "needs a sweep of adapters with a validation split; remove it"))


def _check_surroundings(spec: "JobSpec") -> None:
    wanted = spec.environment
    if wanted and wanted.image and not kind_rules.RULES[spec.kind].takes_image:
        raise InvalidField(("environment.image", "is for commands; name a venv or a requirements file"))
    if wanted and wanted.recipe and not (spec.code or spec.workdir or wanted.recipe.startswith("/")):
        raise InvalidField(("code", f"is needed to bring {wanted.recipe} to the nodes; give it, or workdir"))
    if both := sorted(spec.env.keys() & spec.secrets):
        raise InvalidField((f"env.{both[0]}", "is also among the secrets; remove it here"))
    for name in re.findall(r"\{data\.([\w.-]+)\}", f"{spec.command} {spec.env}"):
        if name != name.lower() and name.lower() in spec.datasets:
            raise InvalidField(
                ("datasets", f"{{data.{name}}} would not be filled; write names in lower case")
            )
    if spec.code is not None and spec.workdir is not None:
        raise InvalidField(("workdir", "can't be used with code; keep one of the two"))
    if spec.workdir is not None and not spec.workdir.startswith("/"):
        raise InvalidField(("workdir", "must be an absolute path on the hosts; use code to send a folder"))


def _check_outputs(spec: "JobSpec") -> None:
    for key in ["outputs"] * bool(spec.outputs) + ["resume_workdir"] * spec.resume_workdir:
        if spec.workdir:
            raise InvalidField((key, "has no use with workdir, whose files stay where they are; remove it"))
        if spec.adapter:
            raise InvalidField((key, "has no use in a fine-tune, which keeps its own files; remove it"))
    if spec.resume_workdir and spec.outputs == []:
        raise InvalidField(("resume_workdir", "has nothing to bring back, as outputs is []; remove one"))


def _check_hold(spec: "JobSpec") -> None:
    """Refuse settings that would run anything, since a hold may be placed on any node."""
    if other := sorted(spec.model_fields_set - set(OF_A_HOLD)):
        raise InvalidField((other[0], "has no use in a hold, which runs nothing; remove it"))
    if spec.resources and (spec.resources.nodes > 1 or spec.resources.vram == "auto"):
        raise InvalidField(("resources", "a hold is on one node, with whole cards or a given vram"))
    for key in ("after", "after_any", "wait_for_hardware") if spec.start_at else ():
        if getattr(spec, key):
            raise InvalidField((key, "has no use in a booking, which starts at its time; remove one"))


def _check_test(spec: "JobSpec") -> None:
    if other := sorted(spec.model_fields_set - _OF_A_TEST - {spec.kind}):
        raise InvalidField((other[0], f"has no use in a job of kind {spec.kind}; remove it"))


def _check_command(spec: "JobSpec") -> None:
    if spec.ddp and spec.ddp.model_fields_set - {"min_nodes"}:
        raise InvalidField(
            ("kind", "must be ddp for a job with ddp settings; a command takes only min_nodes")
        )
    if spec.command is None:
        raise InvalidField(("command", "is required; say what to run, such as [python, train.py]"))


def _check_adapter(spec: "JobSpec") -> None:
    if spec.adapter is None:
        raise InvalidField(("adapter", "is required for kind adapter; give base_model and dataset"))
    if spec.ddp and not spec.trains_in_parallel:
        raise InvalidField(("ddp", "needs several cards or nodes; raise resources.gpus or resources.nodes"))
    for key in _SET_BY_THE_ADAPTER:
        if spec.ddp and key in spec.ddp.model_fields_set:
            raise InvalidField((f"ddp.{key}", "comes from the adapter's own settings; remove it"))
    if spec.trains_in_parallel and spec.early_stopping:
        raise InvalidField(("early_stopping", "works for adapters on one card each; remove it"))
    has_one_card = spec.resources and spec.resources.vram != "auto" and not spec.trains_in_parallel
    if spec.adapter.shard is True and has_one_card:
        raise InvalidField(("adapter.shard", "needs several cards; raise resources.gpus, or set vram: auto"))
    if spec.ddp and spec.adapter.shard is True:
        raise InvalidField(("ddp", "has no use with adapter.shard, whose ranks work in step; remove it"))


def _check_ddp(spec: "JobSpec") -> None:
    if spec.ddp is None or spec.ddp.entry is None:
        raise InvalidField(("ddp.entry", "is required for kind ddp; name a function, such as model.py:build"))
    file = spec.ddp.entry.rpartition(":")[0]
    if file.endswith(".py") and not (file.startswith("/") or spec.code or spec.workdir):
        raise InvalidField(("code", f"is needed to bring {file:.60} to the nodes; give it, or workdir"))


_OF_KINDS = {
    "hold": _check_hold,
    "command": _check_command,
    "adapter": _check_adapter,
    "ddp": _check_ddp,
    "selftest": _check_test,
    "link_test": _check_test,
}
