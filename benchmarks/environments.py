"""How soon a job starts whose locked environment its node has built already, beside one with no environment.

    python -m benchmarks.environments [PACKAGE...]

It locks a project with those packages, from the index that uv is set up for. The code changes for every job.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from uv import find_uv_bin

from gpufleet import Client
from tests.support.lab import Lab

ROUNDS = 10
PACKAGES = ["numpy", "pandas", "scikit-learn", "matplotlib"]


def start_s(client: Client, folder: Path, environment: str | None) -> float:
    """Return the time from the call that submits a job to its first line of Python."""
    (folder / "train.py").write_text(f"import time; print(time.time())  # {time.time()}")
    began_s = time.time()
    job = client.submit({"command": "python train.py", "code": str(folder), "environment": environment})
    assert client.wait(job.id).state == "succeeded", client.log(job.id, setup=True).decode()
    return float(client.log(job.id)) - began_s


def main() -> None:
    with tempfile.TemporaryDirectory() as top, Lab(Path(top, "lab")) as lab:
        (folder := Path(top, "study")).mkdir()
        project = f'[project]\nname = "study"\nversion = "0"\ndependencies = {sys.argv[1:] or PACKAGES}\n'
        (folder / "pyproject.toml").write_text(project)
        subprocess.run([find_uv_bin(), "lock", "--python", sys.executable], cwd=folder, check=True)
        lab.add_worker("birch", env={"UV_CACHE_DIR": f"{top}/cache"})
        client = Client(lab.url, lab.connection.token)
        print(f"The first job, which builds it: {start_s(client, folder, 'uv.lock'):.1f} s")
        rounds = [[start_s(client, folder, one) for one in (None, "uv.lock")] for _ in range(ROUNDS)]
    for name, times in zip(("No environment", "The same lock file"), zip(*rounds, strict=True), strict=True):
        print(f"{name}: median {statistics.median(times):.2f} s, slowest {max(times):.2f} s")


if __name__ == "__main__":
    main()
