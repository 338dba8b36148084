"""gpufleet in both modes beside jobd and tuned Slurm: how quickly each takes, starts and turns over jobs.

python -m benchmarks.peers --jobd VENV [--rounds 3]

Needs root, Debian's slurmctld, slurmd, slurm-client and munge, and a venv with jobd[worker]. All runs in a
network namespace of its own. The systems take turns, each alone, and jobs stamp their own times.
"""

import argparse
import contextlib
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import peers_systems as systems
from benchmarks.peers_systems import SLOTS, Submit
from tests.support import netns
from tests.support.waiting import until

SAMPLES, DRAINED, QUEUED = 20, 200, 2000
OURS = ("embedded", "production")
START, NEXT = "Idle, submit to start (ms)", "Exit to next start (ms)"
DRAIN, STREAM = f"Drain of {DRAINED} queued jobs (/s)", f"{DRAINED} jobs, first submit to last end (/s)"
SUBMIT = f"Submit with {QUEUED:,} queued (ms)"


class Trial:
    def __init__(self, submit: Submit, folder: Path) -> None:
        self._submit, self._folder, self._files = submit, folder, 0

    def _new_file(self) -> Path:
        self._files += 1
        return self._folder / f"stamps-{self._files}"

    @staticmethod
    def _stamp(file: Path) -> str:
        return f"date +%s.%N >> {file}"

    @staticmethod
    def _stamps(file: Path, count: int) -> list[float]:
        until(lambda: file.exists() and len(file.read_text().split()) >= count, file.name, 600)
        return sorted(map(float, file.read_text().split()))

    @contextlib.contextmanager
    def _occupied(self, slots: int) -> Iterator[None]:
        """By jobs that read a pipe, which costs nothing while they wait."""
        started, pipe = self._new_file(), self._new_file()
        os.mkfifo(pipe)
        held = os.open(pipe, os.O_RDWR)
        for _ in range(slots):
            self._submit(f"exec < {pipe}; {self._stamp(started)}; exec cat")
        self._stamps(started, slots)
        yield
        os.close(held)

    def submit_to_start(self) -> float:
        chance, delays = random.Random(0), []
        for _ in range(SAMPLES):
            time.sleep(0.3 + 0.4 * chance.random())
            file, sent_s = self._new_file(), time.time()
            self._submit(self._stamp(file))
            delays.append(self._stamps(file, 1)[0] - sent_s)
        return 1000 * statistics.median(delays)

    def exit_to_next_start(self) -> float:
        """Through the one slot that is left. Lengths vary, so that no polling period is hit or missed."""
        chance, file = random.Random(0), self._new_file()
        with self._occupied(SLOTS - 1):
            with self._occupied(1):
                for _ in range(SAMPLES + 1):
                    stamp = self._stamp(file)
                    self._submit(f"{stamp}; sleep {0.1 + 0.4 * chance.random():.3f}; {stamp}")
            stamps = self._stamps(file, 2 * SAMPLES + 2)
        return 1000 * statistics.median(b - a for a, b in zip(stamps[1:-1:2], stamps[2::2], strict=True))

    def drain(self) -> float:
        file = self._new_file()
        with self._occupied(SLOTS):
            for _ in range(DRAINED):
                self._submit(self._stamp(file))
            time.sleep(2)
            began_s = time.time()
        return DRAINED / (self._stamps(file, DRAINED)[-1] - began_s)

    def stream(self) -> float:
        file, began_s = self._new_file(), time.time()
        for _ in range(DRAINED):
            self._submit(self._stamp(file))
        return DRAINED / (self._stamps(file, DRAINED)[-1] - began_s)

    def submit_to_long_queue(self) -> float:
        times = []
        with self._occupied(SLOTS):
            for _ in range(QUEUED + 200):
                began_s = time.perf_counter()
                self._submit("true")
                times.append(time.perf_counter() - began_s)
        return 1000 * statistics.median(times[QUEUED:])


MEASURES = {
    START: Trial.submit_to_start,
    NEXT: Trial.exit_to_next_start,
    DRAIN: Trial.drain,
    STREAM: Trial.stream,
    SUBMIT: Trial.submit_to_long_queue,
}


def report(found: dict[str, dict[str, list[float]]]) -> None:
    for measure, runs in found.items():
        middle = {name: statistics.median(values) for name, values in runs.items()}
        print(f"\n{measure}")
        peers = {name: value for name, value in middle.items() if name not in OURS}
        for name, values in runs.items():
            line = f"  {name:11}{middle[name]:8.1f}  ({min(values):.1f} to {max(values):.1f})"
            for peer, theirs in peers.items() if name in OURS else ():
                ratio = middle[name] / theirs if measure in (DRAIN, STREAM) else theirs / middle[name]
                line += f"  {ratio:.2f}x as quick as {peer}"
            print(line)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobd", type=Path, required=True, metavar="VENV")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*OURS, "jobd", "slurm"])
    options = parser.parse_args()
    starters = {
        "embedded": systems.embedded,
        "production": systems.production,
        "jobd": partial(systems.jobd, venv=options.jobd.resolve()),
        "slurm": systems.slurm,
    }
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with netns.Network(1) as network:
        netns.enter(network.namespaces[0])
        for name in list(options.only or starters) * options.rounds:
            with tempfile.TemporaryDirectory() as folder, starters[name](Path(folder)) as submit:
                trial = Trial(submit, Path(folder))
                for measure, take in MEASURES.items():
                    time.sleep(2)
                    found[measure][name].append(take(trial))
                    print(f"{name}: {measure}: {found[measure][name][-1]:.1f}", flush=True)
    report(found)


if __name__ == "__main__":
    main()
