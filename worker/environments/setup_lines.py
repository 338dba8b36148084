"""Run a job's `setup` lines, and record the variables that they set.

A program of its own, like build.py. The lines get a virtual environment on top of the job's, so that a
`pip install` among them reaches neither other jobs nor the worker.
"""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

_OF_THE_SHELL = ("_", "PWD", "OLDPWD", "SHLVL")
_WHERE = "import json, site; print(json.dumps(site.getsitepackages()))"


def layer_over_python(layer: Path) -> dict[str, str]:
    """Make the virtual environment. Return the variables that enter it."""
    subprocess.run(["python", "-m", "venv", "--without-pip", layer], check=True)
    [packages] = layer.glob("lib/*/site-packages")
    below = json.loads(subprocess.check_output(["python", "-c", _WHERE]))
    (packages / "~gpufleet-below.pth").write_text(
        "".join(f"import site; site.addsitedir({one!r})\n" for one in below)
    )
    pip = shlex.join([sys.executable, "-m", "pip", "--python", str(layer / "bin" / "python")])
    for name in ("pip", "pip3"):
        (layer / "bin" / name).write_text(f'#!/bin/sh\nexec {pip} "$@"\n')
        (layer / "bin" / name).chmod(0o755)
    return {
        "VIRTUAL_ENV": str(layer),
        "PATH": os.pathsep.join([str(layer / "bin"), os.environ["PATH"]]),
        # For commands such as torchrun, which start the Python below.
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(packages)])),
        "GPUFLEET_SETUP_PACKAGES": str(packages),
    }


def main(request: dict[str, Any]) -> None:
    env = os.environ | layer_over_python(Path(request["layer"]))
    # Through libc, as a Python that is built to run on old systems, such as conda's, has no os.memfd_create.
    with open(ctypes.CDLL(None).memfd_create(b"variables", 0), "w+b") as left:
        script = f"trap 'env -0 >&{left.fileno()}' EXIT\n{request['lines']}"
        shell = [bash, "--norc", "-e", "-o", "pipefail"] if (bash := shutil.which("bash")) else ["sh", "-e"]
        if code := subprocess.call([*shell, "-c", script], env=env, pass_fds=[left.fileno()]):
            sys.exit(code if code > 0 else 128 - code)
        left.seek(0)
        env = dict(os.fsdecode(entry).split("=", 1) for entry in left.read().split(b"\0") if entry) or env
    changed = {
        name: value
        for name, value in env.items()
        if os.environ.get(name) != value and name not in _OF_THE_SHELL
    }
    secrets = [os.environ[name] for name in request["secrets"]]
    if holding := [name for name, value in changed.items() if any(one in value for one in secrets)]:
        sys.exit(
            f"Error: {holding[0]} holds a secret, and would be written to disk; set it in the command instead"
        )
    Path(request["result"]).write_text(json.dumps({"variables": changed}))


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
