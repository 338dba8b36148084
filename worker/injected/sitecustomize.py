"""What every Python of a command job loads as it starts, as this folder is on its PYTHONPATH.

It lends `gpufleet.report` to an environment that lacks it, registers a callback with Lightning, and has
`accelerate launch` span the job's nodes. That Python may be any from 3.6 on, so this keeps it plain.
"""

import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader

_HERE = os.path.dirname(os.path.abspath(__file__))
_LENT = {
    "gpufleet": os.path.normpath(os.path.join(_HERE, "..", "..", "gpufleet", "injob.py")),
    "_gpufleet_lightning": os.path.join(_HERE, "lightning_callback.py"),
    "_gpufleet_pytorch_lightning": os.path.join(_HERE, "lightning_callback.py"),
}
_ENTRY_POINTS = """
[lightning.pytorch.callbacks_factory]
gpufleet = _gpufleet_lightning:Progress
[pytorch_lightning.callbacks_factory]
gpufleet = _gpufleet_pytorch_lightning:Progress
"""


class Lender:
    """It comes last among the finders, so whatever the environment has itself wins."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        return ModuleSpec(name, SourceFileLoader(name, _LENT[name])) if name in _LENT else None

    @staticmethod
    def find_distributions(context: object = None) -> "list[object]":
        """Offer the entry points only where Lightning is loaded, so that `pip freeze` stays as it is."""
        if getattr(context, "name", None) or not sys.modules.keys() & {"lightning", "pytorch_lightning"}:
            return []
        from importlib.metadata import Distribution

        files = {"entry_points.txt": _ENTRY_POINTS, "METADATA": "Name: gpufleet-lightning\nVersion: 1\n"}
        methods = {"read_text": lambda _, name: files.get(name), "locate_file": lambda _, path: path}
        return [type("Lent", (Distribution,), methods)()]


def _span_nodes_with_accelerate() -> None:
    """Give `accelerate launch` the job's nodes, as it reads no variable. Options of the job win."""
    program, env = os.path.basename(sys.argv[0]), os.environ
    if program == "-m":
        program = "accelerate-launch" * ("accelerate.commands.launch" in getattr(sys, "orig_argv", ()))
    at = (
        1
        if program == "accelerate-launch"
        else 2
        if [program, *sys.argv[1:2]] == ["accelerate", "launch"]
        else 0
    )
    if not at or int(env.get("NNODES", 1)) < 2:
        return
    end = next((n for n, word in enumerate(sys.argv) if n >= at and word.endswith(".py")), len(sys.argv))
    given = {word.partition("=")[0].lstrip("-").replace("-", "_") for word in sys.argv[at:end]}
    if "machine_rank" in given:
        return
    has_cards = env.get("CUDA_VISIBLE_DEVICES") and not env.get("GPUFLEET_SIMULATED") and "cpu" not in given
    options = {
        "num_machines": env["NNODES"],
        "machine_rank": env["NODE_RANK"],
        "main_process_ip": env["MASTER_ADDR"],
        "main_process_port": env["MASTER_PORT"],
        "num_processes": int(env["NNODES"]) * (int(env["PET_NPROC_PER_NODE"]) if has_cards else 1),
        "deepspeed_multinode_launcher": "standard",
    }
    on_cpu = not has_cards and not given & {"multi_gpu", "use_deepspeed", "use_fsdp"}
    sys.argv[at:at] = [f"--{name}={value}" for name, value in options.items()] + ["--cpu"] * on_cpu
    # With one process on a node it starts no torchrun, which would have set these.
    env.update(RANK=env["NODE_RANK"], WORLD_SIZE=env["NNODES"], LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")


def _load_the_hidden_sitecustomize() -> None:
    spec = PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(sys.modules.setdefault("_sitecustomize", module_from_spec(spec)))


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    sys.meta_path.append(Lender)
    # PYTHONPATH alone would leave out what `setup` installed with `pip install -e`.
    if os.environ.get("GPUFLEET_SETUP_PACKAGES") in sys.path:
        site.addsitedir(os.environ["GPUFLEET_SETUP_PACKAGES"])
    if getattr(sys, "argv", None):
        _span_nodes_with_accelerate()
    _load_the_hidden_sitecustomize()
