import subprocess
import sys
from pathlib import Path

from benchmarks.faults.rig import FAULTS
from tests.support.programs import needs_root, program


def test_the_promises_hold_through_one_real_fault_of_each_kind():
    needs_root("make network namespaces and mount small disks")
    program("ip", "iproute2"), program("gcc", "gcc")
    argv = [sys.executable, "-m", "benchmarks.faults", "--jobs", "40", "--faults", str(len(FAULTS))]
    result = subprocess.run(argv, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(f"1 {kind}\n" in result.stdout for kind in FAULTS)
