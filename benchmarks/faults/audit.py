"""What the server says of each job, against what the jobs themselves wrote down."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.faults.rig import Rig

# A frozen attempt that was replaced may run for this long after its host wakes.
STOP_ON_WAKING_S = 5
SHARES_PER_CARD = 2


@dataclass(frozen=True)
class Run:
    job: int
    attempt: int
    host: str
    cards: list[str]
    began_s: float
    last_s: float
    output: bytes

    @classmethod
    def read(cls, path: Path) -> "Run":
        output, (job, attempt, _) = path.read_bytes(), path.name.split(".")
        lines = [line.split() for line in output.decode().splitlines()]
        began, host, cards = lines[0]
        indices = [index for index in cards.removeprefix("cards=").split(",") if index]
        return cls(int(job), int(attempt), host, indices, float(began), float(lines[-1][0]), output)

    @property
    def finished(self) -> bool:
        return self.output.endswith(b" finished\n")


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
        if sorted(job["id"] for job in jobs) != sorted(self._sent):
            yield f"{len(self._sent)} jobs were acknowledged, and the server has {len(jobs)}"
        for job in jobs:
            runs = [run for run in self._runs if run.job == job["id"]]
            for check in (self._result, self._starts, self._logs):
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
        paths = [file["path"] for file in self._lab.get(f"/jobs/{job['id']}/artifacts")["items"]]
        results = [self._lab.http.get(f"/jobs/{job['id']}/artifacts/{path}").text for path in paths]
        if results != [f"{last}\n"] * len(parts):
            yield f"its results are {results}, and attempt {last} was accepted"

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
