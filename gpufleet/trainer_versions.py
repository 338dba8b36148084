"""Which adapter and ddp settings each version of the trainer knows.

A worker refuses a job with a key that it doesn't know, so it reports its version and gets only what it reads.
"""

from typing import Any

from gpufleet.adapter_spec import AdapterSpec
from gpufleet.ddp_spec import DdpSpec

FIRST, CURRENT = 1, 2
_ADDED = (
    "split",
    "eval_dataset",
    "eval_split",
    "chat_template",
    "use_rslora",
    "modules_to_save",
    "method",
    "beta",
    "warmup_ratio",
    "keep",
    "offload",
    "shard",
)
_FIRST_COLUMNS = {
    *("messages", "conversations", "instruction", "input", "output", "response"),
    *("prompt", "completion", "question", "answer", "system", "context", "text"),
}


def newer_settings(settings: AdapterSpec | None) -> list[str]:
    """List the settings whose values the first version can't train with."""
    if settings is None:
        return []
    return [
        *["dataset as a list"] * isinstance(settings.dataset, list),
        *["precision: fp16"] * (settings.precision == "fp16"),
        *(f"columns.{key}" for key in settings.columns if key not in _FIRST_COLUMNS),
        *(key for key in _ADDED if not _is_default(settings, key)),
    ]


def newer_ddp_settings(ddp: DdpSpec | None) -> list[str]:
    """List the ddp settings that the first version refuses."""
    if ddp is None:
        return []
    return ["ddp.policy: auto"] * (ddp.policy == "auto") + ["ddp.stall_timeout"] * bool(ddp.stall_timeout)


def needed_by(settings: AdapterSpec | None) -> int:
    return CURRENT if newer_settings(settings) else FIRST


def reported_in(facts: dict[str, Any]) -> int:
    """Return a node's version. One that has not reported yet is taken to be up to date."""
    return min(facts.get("trainer_version", FIRST), CURRENT) if facts else CURRENT


def without_unused(dumped: dict[str, Any], settings: AdapterSpec) -> dict[str, Any]:
    """Leave out the added settings that are at their defaults, so that the first version reads the rest."""
    return {key: value for key, value in dumped.items() if not (key in _ADDED and _is_default(settings, key))}


def _is_default(settings: AdapterSpec, key: str) -> bool:
    return bool(getattr(settings, key) == AdapterSpec.model_fields[key].default)
