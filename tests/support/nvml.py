"""A driver whose answers a test decides: fake_nvml.c, built with gcc."""

import subprocess
from pathlib import Path

from tests.support.programs import program

MIB = 1024**2
NOT_SUPPORTED, NO_PERMISSION, GPU_IS_LOST, MISMATCH, UNKNOWN = "!3", "!4", "!15", "!18", "!999"


def card(name="NVIDIA GeForce RTX 4090", total_mb=24564, used_mb=0, held=(), **answers):
    """`held` is pairs of a pid and its MiB. `answers` replace whole answers."""
    return {
        "handle": "ok",
        "name": name,
        "memory": f"{total_mb * MIB} {(used_mb or sum(mb for _, mb in held)) * MIB}",
        "utilization": 37,
        "temperature": 61,
        "power": 212500,
        "power_limit": 450000,
        "processes": " ".join(f"{pid} {mb * MIB}" for pid, mb in held),
        **answers,
    }


class FakeDriver:
    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        source = Path(__file__).with_name("fake_nvml.c")
        build = [program("gcc", "gcc"), "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source]
        subprocess.run(build, check=True)
        self._file = folder / "answers"
        self.env = {"LD_LIBRARY_PATH": str(folder), "FAKE_NVML": str(self._file)}
        self.show()

    def show(self, *cards, init="ok", version="580.95"):
        answers = {0: {"init": init, "driver": version, "count": len(cards)}}
        for handle, one in enumerate(cards, start=1):
            slices = one.get("slices", [])
            answers[handle] = {"uuid": f"GPU-{handle - 1:04}", **one, "slices": len(slices)}
            for slot, piece in enumerate(slices):
                answers[handle * 100 + slot] = {"uuid": f"MIG-{handle - 1}-{slot}", **piece}
        lines = (f"{handle}.{key} {value}\n" for handle, one in answers.items() for key, value in one.items())
        partial = self._file.with_suffix(".partial")
        partial.write_text("".join(lines))
        partial.replace(self._file)
