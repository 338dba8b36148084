"""A batch job's other nodes, which run no script. They wait for the tasks of `srun`."""

import contextlib
import os
import queue
import signal
import time
from dataclasses import replace
from pathlib import Path

from worker.slurm import channel
from worker.slurm.channel import Channel
from worker.slurm.job import Job
from worker.slurm.mirror import Mirror
from worker.slurm.tasks import Part, Tasks

JOIN_S = 300


class Peer:
    def __init__(self, job: Job, env: dict[str, str]) -> None:
        self._job, self._env = job, env
        self._running: set[Tasks] = set()
        self._ending: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._has_joined = False

    def run(self) -> int:
        signal.signal(signal.SIGTERM, self._terminate)
        with contextlib.closing(first := self._call_first_node()):
            listener = channel.listen(first.own_host)
            channel.serve(listener, self._job.key, self._handle)
            first.send(self._job.rank, listener.getsockname()[:2])
        print(
            f"This node runs the tasks of srun. Their output is in the log of {self._job.nodes[0]}.",
            flush=True,
        )
        return self._ending.get()

    def _call_first_node(self) -> Channel:
        give_up_s = time.monotonic() + JOIN_S
        while True:
            try:
                return channel.call(self._job.first_node, self._job.key)
            except OSError as error:
                if time.monotonic() > give_up_s:
                    raise OSError(
                        f"{self._job.nodes[0]} can't be reached at {self._job.first_node}: {error}"
                    ) from None
                time.sleep(0.1)

    def _terminate(self, number: int, frame: object) -> None:
        """Stop the tasks, but stay, so that what they save still reaches the first node."""
        if not self._has_joined:
            os._exit(128 + number)
        for tasks in list(self._running):
            tasks.signal(number)

    def _handle(self, caller: Channel) -> None:
        kind, *details = caller.receive()
        self._follow(caller) if kind == "join" else self._run_tasks(caller, *details)

    def _follow(self, first: Channel) -> None:
        """Exchange files whenever the first node says, until it ends."""
        code = 0  # Whatever went wrong on the first node is reported there.
        try:
            mirror = None if self._job.shares_folder else Mirror(Path.cwd(), first, self._job.nodes[0])
            self._has_joined = True
            first.send("joined")
            while (order := first.receive()[0]) != "end":
                assert mirror
                first.send(mirror.receive_changes()) if order == "receive" else mirror.send_changes()
            if mirror:
                mirror.drop_copies()
        except (EOFError, ConnectionError):
            pass
        except OSError as error:
            print(f"error: The job's files can't be copied to this node: {error}", flush=True)
            code = 1
        finally:
            self._ending.put(code)

    def _run_tasks(self, srun: Channel, part: Part, launch: str, removed: list[str]) -> None:
        """Run tasks. `part.env` has only what the script changed, with a NUL for each value that it had."""

        def here(text: str) -> str:
            return text.replace(launch, self._job.launch)

        changed = {
            name: here(value).replace("\0", self._env.get(name, "")) for name, value in part.env.items()
        }
        env = {name: value for name, value in self._env.items() if name not in removed} | changed
        tasks = Tasks(replace(part, argv=list(map(here, part.argv)), cwd=here(part.cwd), env=env), srun.tell)
        self._running.add(tasks)
        try:
            while True:
                kind, value = srun.receive()
                if kind == "input":
                    tasks.feed(value)
                else:
                    tasks.signal(value)
        finally:
            tasks.signal(signal.SIGKILL)
            self._running.discard(tasks)
