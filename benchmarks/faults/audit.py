"""What the server says of each job, against what the jobs themselves wrote down."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.rig import Rig

# A frozen attempt that was replaced may run for this long after its host wakes.
STOP_ON_WAKING_S = 5
SHARES_PER_CARD = 2
FAILED_ONCE = 4


@dataclass(frozen=True)
class Run:
    job: int
    attempt: int
    host: str
    rank: int
    name: str
    cards: list[str]
    began_s: float
    last_s: float
    output: bytes

    @classmethod
    def read(cls, path: Path) -> "Run":
        output, (job, attempt, _) = path.read_bytes(), path.name.split(".")
        lines = [line.split() for line in output.decode().splitlines()]
        began, host, cards, rank = lines[0]
        indices = [index for index in cards.removeprefix("cards=").split(",") if index]
        return cls(
            int(job),
            int(attempt),
            host,
            int(rank),
            path.name,
            indices,
            float(began),
            float(lines[-1][0]),
            output,
        )

    @property
    def saves(self) -> list[str]:
        return re.findall(r"saved (\S+)", self.output.decode())

    @property
    def finished(self) -> bool:
        return self.output.endswith(b" finished\n")


def _hash(mark: str, size: int) -> str:
    return hashlib.sha256(mark.ljust(size).encode()).hexdigest()


def _files_of(job: int, save: str, rank: int, count: int) -> dict[str, str]:
    sizes = {f"{rank}-{number + 1}": 400 for number in range(count)} | {f"{rank}-large": 300000}
    return {f"checkpoint/{save}/{name}": _hash(f"{job} {save} {name}", size) for name, size in sizes.items()}


class Audit:
    def __init__(self, rig: Rig, sent: dict[int, dict[str, Any]]) -> None:
        self._rig, self._lab, self._sent = rig, rig.lab, sent
        self._runs = [Run.read(path) for path in rig.truth.iterdir() if path.stat().st_size]
        self.counts = Counter({"processes started": len(self._runs)})

    def findings(self) -> Iterator[str]:
        yield from self._rig.crashes
        page = self._lab.get("/jobs", limit=500)
        jobs = page["items"]
        while page["next"]:
            page = self._lab.get("/jobs", limit=500, cursor=page["next"])
            jobs += page["items"]
        jobs = [job for job in jobs if job["id"] != self._rig.large_job]
        if sorted(job["id"] for job in jobs) != sorted(self._sent):
            yield f"{len(self._sent)} jobs were acknowledged, and the server has {len(jobs)}"
        for job in jobs:
            runs = [run for run in self._runs if run.job == job["id"]]
            for check in (self._result, self._starts, self._logs, self._given):
                yield from (f"job {job['id']}: {finding}" for finding in check(job, runs))
        yield from self._bookings()
        for node in self._lab.get("/nodes")["items"]:
            if any(card["vram_reserved_mb"] for card in node["gpus"]):
                yield f"{node['name']} still has a card booked"

    def _result(self, job: dict[str, Any], runs: list[Run]) -> Iterator[str]:
        sent, last = self._sent[job["id"]], len(job["attempts"])
        code = int(sent["command"][-1])
        if (job["state"], job["exit_code"]) != ("failed" if code else "succeeded", code):
            yield f"it is {job['state']}, for {job['reason']}, with exit code {job['exit_code']}"
        if any(attempt["state"] == "succeeded" for attempt in job["attempts"][:-1]):
            yield "more than one attempt was accepted"
        parts = [run for run in runs if run.attempt == last and run.finished]
        if len(parts) != sent["resources"].get("nodes", 1):
            yield "its accepted attempt did not really finish"
        stored = self._lab.files(job["id"])
        for run in parts:
            top, mark = f"rank-{run.rank}/" * bool(run.rank), f"{run.job} {last} {run.host}"
            written = {"result": mark.ljust(60 * int(sent["command"][3])), "workdir/model": mark.ljust(1000)}
            written |= {
                f"workdir/state-{run.rank}": f"{run.job} {save}".ljust(2000) for save in run.saves[-1:]
            }
            for path, text in written.items():
                self.counts["bytes of artifacts compared"] += len(text)
                if stored.pop(top + path, None) != text.encode():
                    yield f"its {top}{path} is not what attempt {last} wrote"
        if strays := [path for path in stored if not (sent["resume_workdir"] and "state-" in path)]:
            yield f"it has files that attempt {last} did not write: {strays}"

    def _given(self, job: dict[str, Any], runs: list[Run]) -> Iterator[str]:
        """Check the checkpoint and the working folder that each later attempt started with."""
        sent = self._sent[job["id"]]
        for run in [run for run in runs if run.attempt > 1]:
            given = {
                path: sha256
                for sha256, path in map(str.split, (self._rig.given / run.name).read_text().splitlines())
            }
            for save in [path.split("/")[1] for path in given if path.endswith("manifest.json")]:
                ranks = [
                    n
                    for n in (0, 1)
                    if given[f"checkpoint/{save}/manifest.json"] == _hash(f"{run.job} {n}", 1)
                ]
                wrote = _files_of(run.job, save, ranks[0], int(sent["command"][4])) if ranks else {"": ""}
                self.counts["checkpoints compared"] += 1
                if not wrote.items() <= given.items():
                    yield f"attempt {run.attempt} was given a mixed or partial {save}"
            before = [one for one in runs if one.attempt == run.attempt - 1 and one.saves]
            previous = job["attempts"][run.attempt - 2]
            is_orderly = (previous["reason"], previous["exit_code"]) == ("exit_code", FAILED_ONCE)
            for one in before if is_orderly and len(previous["nodes"]) == 1 else ():
                wrote = _files_of(run.job, one.saves[-1], one.rank, int(sent["command"][4]))
                if sent["resume_workdir"]:
                    wrote[f"code/state-{one.rank}"] = _hash(f"{run.job} {one.saves[-1]}", 2000)
                self.counts["last saves that had to come back"] += 1
                if not wrote.items() <= given.items():
                    yield f"attempt {run.attempt} did not get {one.saves[-1]} back"

    def _starts(self, job: dict[str, Any], runs: list[Run]) -> Iterator[str]:
        if len({(run.attempt, run.host) for run in runs}) != len(runs):
            yield "one launch started twice"
        if len({run.attempt for run in runs}) > 1 and not self._sent[job["id"]]["retries"]:
            yield "it has no retries, and started twice"
        for run in runs:
            if replaced_s := min((one.began_s for one in runs if one.attempt > run.attempt), default=None):
                woke = [
                    end_s for began_s, end_s in self._rig.frozen[run.host] if began_s < replaced_s < end_s + 1
                ]
                self.counts["superseded launches"] += 1
                self.counts["superseded launches that were frozen"] += bool(woke)
                if run.last_s > (max(woke) + STOP_ON_WAKING_S if woke else replaced_s):
                    yield f"attempt {run.attempt} ran on for {run.last_s - replaced_s:.1f} s beside the next"

    def _logs(self, job: dict[str, Any], runs: list[Run]) -> Iterator[str]:
        for run in runs:
            log = self._lab.log(job["id"], attempt=run.attempt, node=run.host)
            self.counts["bytes of log compared"] += len(run.output)
            # SIGKILL may come between writing a line down and printing it.
            all_but_last = run.output[: run.output.rfind(b"\n", 0, -1) + 1]
            if log != run.output and (run.finished or log != all_but_last):
                yield f"attempt {run.attempt} printed {len(run.output)} bytes; its log has {len(log)}"

    def _bookings(self) -> Iterator[str]:
        on_card = defaultdict(list)
        for run in self._runs:
            for card in run.cards:
                on_card[run.host, card].append(run)
        for card, runs in on_card.items():
            for run in runs:
                together = [one for one in runs if one is run or one.began_s <= run.began_s < one.last_s]
                shared = all("vram" in self._sent[one.job]["resources"] for one in together)
                if len(together) > (SHARES_PER_CARD if shared else 1):
                    yield f"card {card} was double-booked, by jobs {[one.job for one in together]}"
