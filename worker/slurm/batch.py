"""The main program of a batch job. On its first node it runs the script, and answers `srun`."""

import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import threading
import time
from pathlib import Path

from gpufleet.errors import UserError
from worker.environments.conda_program import conda_program
from worker.slurm import channel, output
from worker.slurm.channel import Channel
from worker.slurm.job import ADDRESSES, SETTINGS, Address, Job
from worker.slurm.mirror import Mirror
from worker.slurm.peer import JOIN_S, Peer
from worker.slurm.steps import Allocation

# With these, a bare torchrun would wait for nodes that run nothing. srun sets them where they hold.
_RENDEZVOUS = ("PET_", "NODE_RANK", "NNODES")


def main(arguments: list[str]) -> int:
    job = Job.load(arguments[0])
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", *_RENDEZVOUS))}
    env |= job.variables(Path.cwd()) | {SETTINGS: arguments[0]}
    env["GPUFLEET_SLURM_COMMANDS"] = commands = str(job.folder.data / "bin")
    env |= {"PATH": os.pathsep.join([commands, env["PATH"]]), "GPUFLEET_CONDA": conda_program(env) or ""}
    # What lies in a folder of this name is not kept.
    (scratch := job.folder.data / ".cache" / "tmp").mkdir(parents=True, exist_ok=True)
    env = {"TMPDIR": "/tmp", "SLURM_TMPDIR": str(scratch)} | env
    return Peer(job, env).run() if job.rank else Batch(job, env).run()


class Batch:
    def __init__(self, job: Job, env: dict[str, str]) -> None:
        self._job, self._env, self._root = job, env, Path.cwd()
        self._cwd = self._root / (job.slurm["chdir"] or "")
        self._allocation, self._sruns = Allocation(job), set[Channel]()
        self._peers: dict[int, tuple[Channel, Mirror]] = {}
        self._peer_locks = [threading.Lock() for _ in job.nodes]
        self._files: dict[int, int] = {}
        self._logging = threading.Lock()
        self._is_stopping = False

    def run(self) -> int:
        job, slurm = self._job, self._job.slurm
        pattern = slurm["output"] or ("slurm-%j.out" if slurm["array_task"] is None else "slurm-%A_%a.out")
        paths = [self._cwd / job.file_name(one) for one in (pattern, slurm["error"] or pattern)]
        listener = channel.listen("127.0.0.1")
        others = self._gather_peers(paths)
        channel.serve(listener, job.key, self._serve_srun)
        for stream, path in zip((output.OUTPUT, output.ERROR), paths, strict=True):
            self._open(stream, path)
        with open(self._cwd / job.file_name(slurm["input"]) if slurm["input"] else os.devnull, "rb") as stdin:
            script = subprocess.Popen(
                job.argv,
                cwd=self._cwd,
                env=self._env
                | {ADDRESSES: json.dumps([(job.first_node[0], listener.getsockname()[1]), *others])},
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if paths[0] == paths[1] else subprocess.PIPE,
                process_group=0,
            )
        signal.signal(signal.SIGTERM, lambda *_: self._terminate(script))
        if slurm["signal"]:
            channel.in_background(self._warn_before_the_limit, script)
        # A shell dies of SIGTERM at once, while the program that it started may still be saving.
        output.copy(script, self._emit, lambda: script.poll() is not None and not self._is_stopping)
        code = script.wait()
        self._dismiss_peers()
        return code if code >= 0 else 128 - code

    def _open(self, stream: int, path: Path) -> None:
        try:
            if not (path.is_relative_to("/dev") and path.parent.name != "shm"):
                self._files[stream] = output.open_file(path, self._job.slurm["append"])
        except UserError as error:
            self._say(f"{error}. The output is in this log alone.")

    def _emit(self, stream: int, data: bytes) -> None:
        self._log(data)
        try:
            if stream in self._files:
                output.write(self._files[stream], data)
        except OSError as error:
            del self._files[stream]
            self._say(f"Its output file can't be written ({error.strerror}). The rest is in this log alone.")

    def _log(self, data: bytes) -> None:
        with self._logging:
            output.write(1, data)

    def _say(self, text: str) -> None:
        self._log(os.fsencode(f"gpufleet: {text}\n"))

    def _terminate(self, script: subprocess.Popen[bytes]) -> None:
        self._is_stopping = True
        with contextlib.suppress(ProcessLookupError):
            os.killpg(script.pid, signal.SIGTERM)

    def _warn_before_the_limit(self, script: subprocess.Popen[bytes]) -> None:
        job, wanted, began_s = self._job, self._job.slurm["signal"], time.monotonic()
        number = signal.Signals[wanted["name"]]
        while True:
            time.sleep(1)
            limit_s = job.folder.time_limit_s(job.time_limit_s)
            if limit_s and time.monotonic() - began_s >= limit_s - wanted["before_s"]:
                break
        if wanted["to_script"]:
            script.send_signal(number)
        for srun in [] if wanted["to_script"] else list(self._sruns):
            srun.tell("signal", number)

    def _gather_peers(self, skipped: list[Path]) -> list[Address]:
        """Wait for the other nodes on MASTER_PORT, and then free that port for the script."""
        job, calls = self._job, queue.SimpleQueue[tuple[int, Address]]()
        if len(job.nodes) == 1:
            return []

        def greet(peer: Channel) -> None:
            rank, address = peer.receive()
            with contextlib.suppress(EOFError):
                peer.receive()  # The end that closes first keeps the port for a minute.
            calls.put((rank, address))

        with channel.listen("::" if ":" in job.first_node[0] else "", job.first_node[1]) as listener:
            channel.serve(listener, job.key, greet)
            try:
                found = dict(calls.get(timeout=JOIN_S) for _ in job.nodes[1:])
            except queue.Empty:
                raise UserError(
                    f"not all nodes reached {job.first_node}; open that port between them"
                ) from None
            listener.shutdown(socket.SHUT_RDWR)
        for rank, address in found.items():
            peer = channel.call(address, job.key)
            peer.send("join")
            peer.receive()
            root = job.folder.code  # Empty if the job runs in place.
            self._peers[rank] = peer, Mirror(root, peer, job.nodes[rank], skipped)
        return [found[rank] for rank in sorted(found)]

    def _serve_srun(self, srun: Channel) -> None:
        """Give a step its nodes, with the job's files on them, and fetch what it wrote there."""
        [request] = srun.receive()
        step, shares = self._allocation.take(request)
        others = [share.node for share in shares if share.node and not self._job.shares_folder]
        try:
            for node in others:
                self._exchange(node, "receive")
            srun.send(step, shares, self._env)
            self._sruns.add(srun)
            while (message := srun.receive())[0] == "log":
                self._log(message[1])
            for node in others:
                self._exchange(node, "send")
        finally:
            self._sruns.discard(srun)
            self._allocation.give_back(request, shares)
        srun.send("done", None)

    def _exchange(self, node: int, order: str) -> None:
        """Have a node `receive` this one's changed files, or `send` its own."""
        (peer, mirror), name = self._peers[node], self._job.nodes[node]
        with self._peer_locks[node]:
            try:
                peer.send(order)
                if order == "receive":
                    mirror.send_changes()
                clashes = peer.receive()[0] if order == "receive" else mirror.receive_changes()
            except (OSError, EOFError) as error:
                self._say(f"The job's files could not be exchanged with {name}: {error}")
                peer.close()
                raise
        source = self._job.nodes[0] if order == "receive" else name
        for path in clashes[:20]:
            self._say(f"{path} was written on two nodes. That of {source} is {path}.from-{source}.")

    def _dismiss_peers(self) -> None:
        for node, (peer, _) in self._peers.items():
            with contextlib.suppress(OSError, EOFError):
                if not self._job.shares_folder:
                    self._exchange(node, "send")
                peer.send("end")
