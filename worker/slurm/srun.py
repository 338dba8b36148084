"""`srun` within a batch job: runs a command as tasks on the job's nodes, and gathers their output."""

import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from gpufleet.errors import UserError
from gpufleet.slurm import options as slurm_options
from gpufleet.slurm.options import Options
from worker.slurm import channel, output
from worker.slurm.job import Job, addresses, counted
from worker.slurm.steps import Request, Share, request_of
from worker.slurm.tasks import Part, Task, Tasks, labelled

_READ = {
    *("chdir", "cpus-per-task", "error", "exact", "exclude", "exclusive", "export", "gpus", "gpus-per-node"),
    *(
        "gpus-per-task",
        "gres",
        "input",
        "job-name",
        "jobid",
        "kill-on-bad-exit",
        "label",
        "nodelist",
        "nodes",
    ),
    *("ntasks", "ntasks-per-node", "open-mode", "output", "overcommit", "overlap", "quiet", "relative"),
    *("unbuffered", "verbose", "whole"),
}
_REFUSED = ("container", "multi-prog", "pty", "task-epilog", "task-prolog")
_PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)


def main(arguments: list[str]) -> int:
    pairs, argv = slurm_options.parse(arguments, slurm_options.SRUN)
    options, job = dict(pairs), Job.load()
    if refused := [name for name in _REFUSED if name in options]:
        raise UserError(
            f"gpufleet has no --{refused[0]}; have each task's own script do it, by $SLURM_PROCID"
        )
    if options.get("mpi", "none") != "none":
        raise UserError("gpufleet has no --mpi, so each task would run alone; start the program with mpirun")
    if not argv or job.rank:
        raise UserError("it needs a command, and works only on the job's first node")
    return Step(job, options, argv).run()


class Step:
    def __init__(self, job: Job, options: Options, argv: list[str]) -> None:
        self._job, self._options, self._argv = job, options, argv
        self._addresses = addresses()
        self._request: Request = request_of(job, options, [host for host, _ in self._addresses])
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._feeds: list[Callable[[bytes], None]] = []
        self._signals: list[Callable[[int], None]] = []
        self._files: dict[Path, int] = {}
        self._writing = threading.Lock()
        self._node_of: dict[int, int] = {}
        self._cwd = Path(options.get("chdir", "")).absolute()

    def run(self) -> int:
        self._batch = channel.call(("127.0.0.1", self._addresses[0][1]), self._job.key)
        self._batch.send(self._request)
        self._step, shares, started_with = self._batch.receive()
        for name in sorted(self._options.keys() - _READ - {"mpi"}):
            self._batch.send("log", f"gpufleet: srun's --{name} has no effect.\n".encode())
        for number in _PASSED_ON:
            signal.signal(number, lambda number, _: self._events.put(("signal", number)))
        channel.in_background(self._relay, self._batch)
        for part, share in zip(self._parts(shares), shares, strict=True):
            self._start_remote(part, share.node, started_with) if share.node else self._start_local(part)
        stdin = (
            os.open(self._options["input"], os.O_RDONLY)
            if self._options.get("input", "all") not in ("all", "none")
            else 0
        )
        channel.in_background(self._pass_input_on, stdin)
        code = self._gather()
        self._batch.send("done")
        while (event := self._events.get())[0] != "done":
            if event == ("lost", self._batch):
                raise UserError("what its tasks wrote could not be fetched from their nodes")
        return code

    def _parts(self, shares: list[Share]) -> list[Part]:
        options, total = self._options, sum(share.tasks for share in shares)
        env = os.environ | dict(
            one.split("=", 1) for one in options.get("export", "").split(",") if "=" in one
        )
        merges = "error" not in options and ("output" in options or os.path.sameopenfile(1, 2))
        whole_lines = "label" in options or (total > 1 and "unbuffered" not in options)
        parts = []
        for at, share in enumerate(shares):
            ranks = range(len(self._node_of), len(self._node_of) + share.tasks)
            self._node_of |= dict.fromkeys(ranks, share.node)
            shared, each = self._variables(shares, at, ranks), self._request.gpus_per_task
            tasks = [
                Task(
                    rank,
                    shared | {"SLURM_PROCID": str(rank), "SLURM_LOCALID": str(local)},
                    share.cards[local * each : (local + 1) * each] if each and share.cards else share.cards,
                )
                for local, rank in enumerate(ranks)
            ]
            parts.append(Part(self._argv, str(self._cwd), env, tasks, merges, whole_lines))
            for rank in ranks:  # Slurm makes a task's files even if it prints nothing.
                self._file_for(rank, output.OUTPUT), self._file_for(rank, output.ERROR)
        return parts

    def _variables(self, shares: list[Share], at: int, ranks: range) -> dict[str, str]:
        job, share, tasks = self._job, shares[at], [share.tasks for share in shares]
        found: dict[str, object] = {
            **dict.fromkeys(("NTASKS", "NPROCS", "STEP_NUM_TASKS"), sum(tasks)),
            **dict.fromkeys(("NNODES", "STEP_NUM_NODES"), len(shares)),
            **dict.fromkeys(("TASKS_PER_NODE", "STEP_TASKS_PER_NODE"), counted(tasks)),
            **dict.fromkeys(("STEP_ID", "STEPID"), self._step),
            "NODEID": at,
            "GTIDS": ",".join(map(str, ranks)),
            "CPUS_ON_NODE": share.cpus,
            **dict.fromkeys(("LAUNCH_NODE_IPADDR", "SRUN_COMM_HOST"), self._addresses[0][0]),
            "STEP_NODELIST": ",".join(job.nodes[share.node] for share in shares),
        }
        for name in self._options.keys() & {"cpus-per-task", "ntasks-per-node", "job-name"}:
            found[name.upper().replace("-", "_")] = self._options[name]
        if share.cards is not None:
            found["GPUS_ON_NODE"] = len(share.cards)
        env = {f"SLURM_{name}": str(value) for name, value in found.items()}
        if share.tasks > 1 or self._request.is_exact:
            threads = (
                name
                for name, value in os.environ.items()
                if name.endswith("_NUM_THREADS") and value == str(job.cpus)
            )
            env |= dict.fromkeys(threads, str(self._request.cpus_per_task))
        if tasks == [1] * len(job.nodes) and len(tasks) > 1:  # So that a bare torchrun spans the nodes.
            place = {"NNODES": str(len(tasks)), "NODE_RANK": str(at)}
            place |= {name: os.environ[name] for name in ("MASTER_ADDR", "MASTER_PORT") if name in os.environ}
            env |= {f"PET_{name}": value for name, value in place.items()}
        return env

    def _start_local(self, part: Part) -> None:
        tasks = Tasks(part, lambda *event: self._take(event))
        self._feeds.append(tasks.feed)
        self._signals.append(tasks.signal)

    def _start_remote(self, part: Part, node: int, started_with: dict[str, str]) -> None:
        """Send only the script's changes to the variables: each node has its own cards and secrets."""
        changed = {
            name: value.replace(was, "\0")
            if (was := started_with.get(name)) and name.endswith("PATH")
            else value
            for name, value in part.env.items()
            if value != started_with.get(name)
        }
        peer = channel.call(self._addresses[node], self._job.key)
        peer.send(
            "run", replace(part, env=changed), self._job.launch, list(started_with.keys() - part.env.keys())
        )
        self._feeds.append(partial(peer.tell, "input"))
        self._signals.append(partial(peer.tell, "signal"))
        channel.in_background(self._relay, peer)

    def _relay(self, source: channel.Channel) -> None:
        with contextlib.suppress(OSError, EOFError):
            while True:
                self._take(source.receive())
        self._events.put(("lost", source))

    def _take(self, event: tuple[Any, ...]) -> None:
        """Write output at once, so that a slow reader holds the tasks up. Other events are for `_gather`."""
        if event[0] != "output":
            self._events.put(event)
            return
        _, rank, stream, data = event
        data = labelled(rank, len(str(len(self._node_of) - 1)), data) if "label" in self._options else data
        try:
            with self._writing:
                output.write((file := self._file_for(rank, stream)) or stream, data)
            if file:
                self._batch.send("log", data)
        except OSError as error:
            self._events.put(("unwritable", error))

    def _file_for(self, rank: int, stream: int) -> int | None:
        options = self._options
        pattern = (
            options.get("error", options.get("output")) if stream == output.ERROR else options.get("output")
        )
        if pattern in (None, "all", "-"):
            return None
        name = (
            os.devnull
            if pattern == "none"
            else self._job.file_name(str(pattern), self._step, self._node_of[rank], rank)
        )
        if (path := self._cwd / name) not in self._files:
            appends = options.get("open-mode", "a" * self._job.slurm["append"]).startswith("a")
            self._files[path] = output.open_file(path, appends)
        return self._files[path]

    def _pass_input_on(self, stdin: int) -> None:
        data = b" "
        while data:
            data = b""
            with contextlib.suppress(OSError):
                data = b"" if self._options.get("input") == "none" else os.read(stdin, 65536)
            for feed in self._feeds:
                feed(data)

    def _gather(self) -> int:
        """Wait for every task. Return the highest exit status."""
        codes: dict[int, int] = {}
        while len(codes) < len(self._node_of):
            match self._events.get():
                case ("exit", rank, code):
                    codes[rank] = code if code >= 0 else 128 - code
                    if code:
                        self._complain(rank, code)
                case ("signal", number):
                    self._signal(number)
                case ("unwritable", BrokenPipeError()):
                    self._signal(signal.SIGPIPE)
                case (kind, cause):
                    self._signal(signal.SIGKILL)
                    raise cause if kind == "unwritable" else EOFError
        return max(codes.values())

    def _complain(self, rank: int, code: int) -> None:
        how = f"Exited with exit code {code}" if code > 0 else signal.strsignal(-code)
        with self._writing:
            print(f"srun: error: {self._job.nodes[self._node_of[rank]]}: task {rank}: {how}", file=sys.stderr)
        if self._options.get("kill-on-bad-exit", "0") != "0":
            self._signal(signal.SIGTERM)

    def _signal(self, number: int) -> None:
        for send in self._signals:
            send(number)
