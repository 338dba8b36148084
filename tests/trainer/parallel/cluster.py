"""Real nodes on this machine, each with the variables and folders that a worker would give it.

They are forked from a server process that has imported torch and computed nothing.
"""

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import sys

import safetensors.torch
import torch

from gpufleet.ddp_spec import DdpSpec
from tests.support import netns
from tests.support.waiting import until
from trainer.errors import TrainingError
from trainer.parallel.node import run_node

_CONTEXT = multiprocessing.get_context("forkserver")
# The first optimizer imports torch._dynamo, and each child runs the main script's imports again.
_CONTEXT.set_forkserver_preload(["trainer.parallel.node", "torch._dynamo", *{"pytest"} & set(sys.modules)])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _node_main(run, build, spec, env, log, namespace, cgroup):
    os.setsid()
    os.environ.update(env)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    if namespace:
        netns.enter(namespace)
    if cgroup:
        (cgroup / "cgroup.procs").write_text(str(os.getpid()))
    torch.set_num_threads(1)
    try:
        sys.exit(run(build, spec))
    except TrainingError as error:
        sys.exit(f"TrainingError: {error}")


class Cluster:
    def __init__(
        self, folder, build, nodes=2, *, per_node=1, network=None, run=run_node, env=None, **options
    ):
        self.folder, self.nodes, self.network = folder, nodes, network
        self._run, self._build, self._spec = run, build, DdpSpec(**options)
        self._processes = {}
        self.port = free_port()
        self._env = {
            "MASTER_ADDR": network.address(0) if network else "127.0.0.1",
            "MASTER_PORT": str(self.port),
            "NNODES": str(nodes),
            "PET_NPROC_PER_NODE": str(per_node),
            "GLOO_SOCKET_IFNAME": netns.INTERFACE if network else "lo",
            "GPUFLEET_ATTEMPT_KEY": "the key",
            "GPUFLEET_NODES": ",".join(f"host{node}" for node in range(nodes)),
            "GPUFLEET_SIMULATED": "1",
            "XDG_CACHE_HOME": str(folder / "cache"),
            "SHARED_FOLDER": str(folder),
            **(env or {}),
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node, process in self._processes.items():
            if process.exitcode is None:
                self.signal_all(node, signal.SIGKILL)
                process.kill()
            process.join()

    def start(self, *nodes, cgroup=None, **env):
        for node in nodes or range(self.nodes):
            home = self.home(node)
            (home / "checkpoint").mkdir(parents=True, exist_ok=True)
            own = {
                "NODE_RANK": str(node),
                "GPUFLEET_NODE": f"host{node}",
                "GPUFLEET_OUTPUT_DIR": str(home / "output"),
                "GPUFLEET_CHECKPOINT_DIR": str(home / "checkpoint"),
                "GPUFLEET_METRICS_FILE": str(home / "metrics"),
            }
            where = (home / "log", self.network and self.network.namespaces[node], cgroup)
            arguments = (self._run, self._build, self._spec, self._env | own | env, *where)
            self._processes[node] = _CONTEXT.Process(target=_node_main, args=arguments)
            self._processes[node].start()
        return self

    def home(self, node=0):
        return self.folder / f"host{node}"

    def terminate(self, node):
        """As the supervisor does: the main process only."""
        self._processes[node].terminate()

    def signal_all(self, node, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._processes[node].pid, number)

    def exit_codes(self, *nodes, timeout_s=90):
        processes = [self._processes[node] for node in nodes or self._processes]
        until(lambda: all(process.exitcode is not None for process in processes), self.logs, timeout_s)
        return [process.exitcode for process in processes]

    def succeeds(self, *nodes, timeout_s=90):
        """The trained state dict."""
        assert not any(self.exit_codes(*nodes, timeout_s=timeout_s)), self.logs()
        return safetensors.torch.load_file(self.home() / "output" / "model.safetensors")

    def log(self, node=0):
        path = self.home(node) / "log"
        return path.read_text() if path.exists() else ""

    def logs(self):
        return "".join(f"\n--- node {node}\n{self.log(node)}" for node in self._processes)

    def last_line(self, node=0):
        return self.log(node).splitlines()[-1]

    def metrics(self, key=None):
        """The whole lines, or those of them that have `key`."""
        path = self.home() / "metrics"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [line for line in map(json.loads, lines) if key is None or key in line]

    def series(self, key):
        return [line[key] for line in self.metrics(key) if "ranks" not in line]

    def account(self):
        """The newest line about the ranks."""
        return self.metrics("ranks")[-1]


def train(folder, build, nodes=2, **options):
    """The ended cluster, and its trained state dict."""
    with Cluster(folder, build, nodes, **options) as cluster:
        return cluster, cluster.start().succeeds()
