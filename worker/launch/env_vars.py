"""The variables that a job starts with."""

import math
import os
import sys
from pathlib import Path

import psutil

from gpufleet import sweeps
from gpufleet.fields import is_assigned
from gpufleet.spec import JobSpec, dataset_variable
from gpufleet.wire import CardReading, Order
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


def variables_of(
    spec: JobSpec, order: Order, folder: LaunchFolder, cards: list[CardReading], address: str
) -> dict[str, str]:
    """Our defaults, then the job's own, then what the job may not change."""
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
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "CUDA_VISIBLE_DEVICES": visible_devices(cards),
        **({"GPUFLEET_INPUT_DIR": str(folder.inputs)} if folder.inputs.exists() else {}),
        **({"GPUFLEET_SIMULATED": "1"} if any(card.simulated for card in cards) else {}),
    }


def own_variables(spec: JobSpec, order: Order) -> dict[str, str]:
    return {
        name: sweeps.filled(value, data_paths(order))
        for name, value in spec.env.items()
        if not is_assigned(name)
    }


def data_paths(order: Order) -> dict[str, str]:
    """What `{data.NAME}` stands for."""
    return {f"data.{name}": path for name, path in order.datasets.items()}


def visible_devices(cards: list[CardReading]) -> str:
    if any(card.simulated for card in cards) and Path("/dev/nvidiactl").exists():
        return ""  # The index of a pretend card would name one of this host's real ones.
    return ",".join(card.uuid if card.mig_parent else str(card.index) for card in cards)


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
