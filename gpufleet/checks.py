"""One finding of `gpufleet doctor`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Check:
    name: str
    status: str
    """ok, warn or fail"""
    found: str
    fix: str = ""
