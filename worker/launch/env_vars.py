"""The variables that a job starts with."""

import math
import os
import sys
from pathlib import Path

import psutil

from gpufleet import sweeps
from gpufleet.fields import is_assigned
from gpufleet.spec import JobSpec, dataset_variable
from gpufleet.wire import Order
from worker.host.accounts import Account
from worker.settings import inherited_environment
from worker.supervisor.folder import LaunchFolder
from worker.supervisor.processes import LAUNCH_VARIABLE

_THREAD_VARIABLES = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")
_OF_THE_WORKERS_ACCOUNT = ("XDG_", "SSH_", "SUDO_", "DBUS_", "MAIL", "HF_TOKEN")


def of_account(account: Account | None) -> dict[str, str]:
    env = inherited_environment()
    if account is None:
        return env
    env = {name: value for name, value in env.items() if not name.startswith(_OF_THE_WORKERS_ACCOUNT)}
    return env | {"HOME": account.home, "USER": account.name, "LOGNAME": account.name}


def on_host(account: Account | None) -> dict[str, str]:
    env = of_account(account)
    return env | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])}


def variables_of(spec: JobSpec, order: Order, folder: LaunchFolder, address: str) -> dict[str, str]:
    """Return our defaults, overridden by the job's own variables, and those by the ones we assign."""
    env = {"PYTHONUNBUFFERED": "1"}
    env["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = str(math.ceil(spec.grace))
    env |= {f"{library}_NUM_THREADS": str(math.ceil(order.cpus)) for library in _THREAD_VARIABLES}
    env |= _rendezvous(order, address)
    env |= own_variables(spec, order)
    env |= {dataset_variable(name): path for name, path in order.datasets.items()}
    return env | {
        LAUNCH_VARIABLE: folder.path.name,
        "GPUFLEET_JOB_ID": str(order.job_id),
        "GPUFLEET_ATTEMPT": str(order.attempt),
        "GPUFLEET_OUTPUT_DIR": str(folder.output),
        "GPUFLEET_CHECKPOINT_DIR": str(folder.checkpoint),
        "GPUFLEET_METRICS_FILE": str(folder.metrics),
        **({"GPUFLEET_INPUT_DIR": str(folder.inputs)} if folder.inputs.exists() else {}),
    }


def own_variables(spec: JobSpec, order: Order) -> dict[str, str]:
    return {
        name: sweeps.filled(value, data_paths(order))
        for name, value in spec.env.items()
        if not is_assigned(name)
    }


def data_paths(order: Order) -> dict[str, str]:
    """Map each `{data.NAME}` placeholder to its path on this host."""
    return {f"data.{name}": path for name, path in order.datasets.items()}


def _rendezvous(order: Order, address: str) -> dict[str, str]:
    shared = {
        "MASTER_ADDR": order.master_address,
        "MASTER_PORT": str(order.master_port),
        "NODE_RANK": str(order.rank),
        "NNODES": str(order.nodes),
    }
    env = shared | {f"PET_{name}": value for name, value in shared.items()}
    env["PET_NPROC_PER_NODE"] = str(max(1, len(order.cards)))
    if order.nodes > 1 or len(order.cards) > 1:
        env["GPUFLEET_NODE"] = order.node_names[order.rank]
    if order.nodes > 1:
        env["GPUFLEET_ATTEMPT_KEY"], env["GPUFLEET_NODES"] = (
            order.key,
            ",".join(order.node_names[: order.nodes]),
        )
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in addresses):
                # To NCCL a bare name is a prefix, so eth1 would also match eth10.
                env |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return env
