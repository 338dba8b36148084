"""Choosing the build of torch that a host's driver and cards can run.

This needs the standard library alone, and runs on Python 3.10: the installer uses it on a bare host.
"""

import platform
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass

Capability = tuple[int, int]
CPU = "cpu"


@dataclass(frozen=True)
class Build:
    name: str
    """As torch's own versions and uv's `--torch-backend` have it."""
    least_driver: int
    oldest: Capability
    newest: Capability

    def runs_on(self, capability: Capability) -> bool:
        return self.oldest <= capability <= self.newest


# From the support matrix in PyTorch's RELEASE.md, best first. A driver runs every CUDA of one major
# version. torch 2.11 was the last with cu128, which only Blackwell on a driver before 580 still needs.
_BUILDS = {
    "x86_64": (
        Build("cu130", 580, (7, 5), (12, 9)),
        Build("cu126", 525, (5, 0), (9, 0)),
        Build("cu128", 525, (7, 5), (12, 9)),
        Build("cu118", 450, (5, 0), (9, 0)),
    ),
    "aarch64": (
        Build("cu130", 580, (8, 0), (12, 9)),
        Build("cu126", 525, (8, 0), (9, 0)),
        Build("cu128", 525, (8, 0), (12, 9)),
    ),
}


def choose(driver: str, capabilities: Sequence[Capability], machine: str = "") -> Build | None:
    """Return the best of the builds that run on the most cards, or None if none runs on any.

    `driver` is a version such as 550.54.15. `machine` is the processor's kind, by default this host's.
    """
    major = driver.partition(".")[0]
    usable = [
        build
        for build in _BUILDS.get(machine or platform.machine(), ())
        if major.isdigit() and int(major) >= build.least_driver and any(map(build.runs_on, capabilities))
    ]
    return max(usable, key=lambda build: sum(map(build.runs_on, capabilities)), default=None)


def install_line(build: str, python: str = sys.executable, uv: Sequence[str] = ("uv",)) -> str:
    """Return the shell command that replaces the torch of `python`'s environment with a build."""
    options = ["--python", python, "--torch-backend", build, "--reinstall-package", "torch"]
    return shlex.join([*uv, "pip", "install", *options, "torch"])


def advice(
    driver: str, capabilities: Sequence[Capability], installed: str = "", uv: Sequence[str] = ("uv",)
) -> str:
    """Say what to do when torch can't use some of a host's cards.

    `capabilities` are those of all its cards. `installed` is `torch.version.cuda`, or empty for a CPU build.
    """
    if not (driver and capabilities):
        return "Check with nvidia-smi that the driver works."
    if not (build := choose(driver, capabilities)):
        if choose("9999", capabilities):
            return f"No build of torch runs these cards on driver {driver}. Upgrade the driver."
        return "No current build of torch runs on these cards."
    left_out = sorted(
        {f"{major}.{minor}" for major, minor in capabilities if not build.runs_on((major, minor))}
    )
    note = f"No one build runs on all these cards; {build.name} leaves out compute capability "
    note = f"{note}{' and '.join(left_out)}. " if left_out else ""
    if build.name == f"cu{installed.replace('.', '')}":
        return note.strip() or f"This build of torch fits driver {driver}, so check the card with nvidia-smi."
    return f"{note}Install the torch that fits: {install_line(build.name, uv=uv)}"
