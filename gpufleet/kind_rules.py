"""For each kind of job: which of the spec's keys are its own, and its defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from gpufleet.errors import InvalidField
from gpufleet.service_spec import PORT_VARIABLE

if TYPE_CHECKING:
    from gpufleet.spec import JobSpec


@dataclass(frozen=True)
class Rules:
    keys: tuple[str, ...] = ()
    """The keys that it takes, of those that not every kind does."""
    required: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)
    takes_image: bool = False
    is_session: bool = False
    """Whether people connect to it, so that it is one job on one node, with an idle limit."""


RULES = {
    "command": Rules(("command",), takes_image=True),
    "adapter": Rules(),
    "ddp": Rules(),
    "hold": Rules(),
    "shell": Rules(("command",), takes_image=True, is_session=True),
    "service": Rules(
        ("command", "service"),
        ("command",),
        {"retries": 3, "resume_workdir": True},
        takes_image=True,
        is_session=True,
    ),
    "notebook": Rules(("service",), defaults={"resume_workdir": True}, takes_image=True, is_session=True),
    "tensorboard": Rules(("service", "tensorboard"), ("tensorboard",), is_session=True),
    "model_server": Rules(
        ("service", "model_server"), ("model_server",), {"service": {"ready_within": "1h"}}, is_session=True
    ),
    "selftest": Rules(("selftest",), ("selftest",), {"time_limit": "15m"}),
    "link_test": Rules(("link_test",), ("link_test",), {"time_limit": "15m"}),
}
_NOT_FOR_ALL = sorted({key for rules in RULES.values() for key in rules.keys})
_NOT_FOR_SESSIONS = ("sweep", "ddp", "slurm", "silence_limit")


def with_defaults(job: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(RULES.get(str(job.get("kind")).strip().lower().replace("-", "_"), Rules()).defaults)
    if job.get("workdir") or job.get("outputs") == []:
        defaults.pop("resume_workdir", None)
    return job | {key: value for key, value in defaults.items() if job.get(key) is None}


def check(spec: "JobSpec") -> None:
    """Refuse a key that the kind has no use for, or the lack of one that it needs."""
    kind, given, rules = spec.kind, spec.model_fields_set, RULES[spec.kind]
    for key in (*_NOT_FOR_ALL, *(_NOT_FOR_SESSIONS if rules.is_session else ["idle_limit"])):
        if key in given and key not in rules.keys:
            raise InvalidField((key, f"can't be used with kind {kind}; remove it"))
    for key in rules.required:
        if key not in given:
            raise InvalidField((key, f"is required for kind {kind}"))
    if "service" in rules.keys and PORT_VARIABLE in (*spec.env, *spec.secrets):
        raise InvalidField((f"env.{PORT_VARIABLE}", "is chosen by the node, so that it is free; remove it"))
    if rules.is_session and spec.resources and spec.resources.nodes > 1:
        raise InvalidField(
            ("resources.nodes", f"must be 1 for kind {kind}; `gpufleet exec` enters a larger job")
        )
