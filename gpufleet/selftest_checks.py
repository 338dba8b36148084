"""The names of the checks of `gpufleet selftest`."""

from collections.abc import Sequence

# In the order that they run.
CHECKS = (
    "torch",
    "nvml",
    "shared",
    "resume",
    "memory-fp32",
    "memory-bf16",
    "memory-fp16",
    "out-of-memory",
    "streamed",
    "speed",
    "collectives",
    "sharded",
)


def named_by(words: Sequence[str]) -> list[str]:
    """Return the checks that words such as resume and memory name. Raise ValueError for any other."""
    wanted = [word.strip().lower() for word in words]
    for word in wanted:
        if not any(word in (name, name.partition("-")[0]) for name in CHECKS):
            raise ValueError(f"{word!r} is no check; they are {', '.join(CHECKS)}")
    return [name for name in CHECKS if name in wanted or name.partition("-")[0] in wanted]
