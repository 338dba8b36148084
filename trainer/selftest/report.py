"""The selftest's results, as JSON and as text for a bug report."""

import importlib.metadata
import platform
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

ACROSS_DEVICES = ("collectives", "sharded")
_PACKAGES = ("gpufleet", "torch", "transformers", "peft", "nvidia-ml-py")


class Failed(Exception):
    """A check found a fault. The message says what was expected, and what was found."""


class Skipped(Exception):
    """A check doesn't apply to this device. The message says why."""


@dataclass(frozen=True)
class Check:
    name: str
    result: Literal["passed", "failed", "skipped"]
    detail: str
    device: str


@dataclass
class Report:
    device: str = "CPU"
    """The devices that were tested, in words."""
    checks: list[Check] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    speeds: list[dict[str, Any]] = field(default_factory=list)
    seconds: float = 0

    @property
    def failed(self) -> list[Check]:
        return [check for check in self.checks if check.result == "failed"]

    def in_words(self) -> str:
        lines = [f"gpufleet selftest on {self.device}"]
        lines += textwrap.wrap(", ".join(" ".join(pair) for pair in self.versions.items()), 110)
        for device in dict.fromkeys(check.device for check in self.checks):
            lines += ["", device]
            for check in (check for check in self.checks if check.device == device):
                result = check.result.upper() if check.result == "failed" else check.result
                opening = f"  {result:8}{check.name:15}"
                lines += textwrap.wrap(
                    check.detail,
                    110,
                    initial_indent=opening,
                    subsequent_indent=" " * len(opening),
                    break_long_words=False,
                    break_on_hyphens=False,
                )
        counts = Counter(check.result for check in self.checks)
        tally = ", ".join(f"{counts[result]} {result}" for result in ("passed", "failed", "skipped"))
        lines += ["", f"{tally}, in {self.seconds:.0f} s."]
        lines += [f"Failed: {check.name} on {check.device}." for check in self.failed]
        return "\n".join(lines)


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in _PACKAGES:
        found[name] = next(
            (one.version for one in importlib.metadata.distributions(name=name)), "not installed"
        )
    return found | {platform.system(): f"{platform.release()} on {platform.machine()}"}
