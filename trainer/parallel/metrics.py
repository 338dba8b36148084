"""What rank 0 writes about the whole job: points for the charts, each rank's totals, and the log."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpufleet.ddp_spec import DdpSpec
from gpufleet.injob import report as write_line
from gpufleet.units import show_bytes, show_duration

from .net.coordinator import Coordinator
from .progress import Progress
from .timing import Report

POINT_EVERY_S = 0.2
RANKS_EVERY_S = 1.0
PRINT_EVERY_S = 5.0


@dataclass
class RankTotals:
    """One rank's totals for this attempt."""

    node: str
    card: str
    joined_s: float
    left_s: float | None = None
    state: str = "training"
    samples: int = 0
    compute_s: float = 0
    evaluate_s: float = 0
    average_s: float = 0
    bytes_sent: int = 0

    @property
    def samples_per_s(self) -> float:
        return self.samples / self.compute_s if self.compute_s else 0.0


class Metrics:
    def __init__(
        self,
        spec: DdpSpec,
        progress: Progress,
        coordinator: Coordinator,
        auto_choice: Callable[[], dict[str, Any] | None],
    ) -> None:
        self._spec, self._progress, self._coordinator = spec, progress, coordinator
        self._auto_choice = auto_choice
        self._totals: dict[int, RankTotals] = {}
        self._began_s: float | None = None
        self._generation, self._ranks = 0, ""
        self._latest: dict[str, float] = {}
        self._sums: dict[str, float] = defaultdict(float)
        self._loss_weight = self._evaluate_s = 0.0
        self._written_s = {"point": -math.inf, "ranks": -math.inf, "print": -math.inf}

    @property
    def _elapsed_s(self) -> float:
        return 0.0 if self._began_s is None else time.monotonic() - self._began_s

    def regrouped(self, generation: int, cards: dict[int, dict[str, str]], spec: DdpSpec) -> None:
        self._spec = spec
        for name in ("anchor", "divergence", "error_norm"):
            self._latest.pop(name, None)
        if self._began_s is None:
            self._began_s = time.monotonic()
            write_line(step=self._progress.step, total_steps=self._progress.total_steps)
        self._generation = generation
        for rank, card in cards.items():
            self._totals.setdefault(rank, RankTotals(card["node"], card["card"], self._elapsed_s))
        ranks = ", ".join(f"{rank} ({card['card']} on {card['node']})" for rank, card in cards.items())
        if ranks != self._ranks:
            print(f"From step {self._progress.step}, the ranks are {ranks}.", flush=True)
        self._ranks = ranks
        self.write_ranks()

    def record(self, reports: list[Report]) -> None:
        self._add_reports(reports)
        if self._due("point", POINT_EVERY_S) or self._progress.tracker.complete:
            self._write_point()
        if self._due("ranks", RANKS_EVERY_S):
            self.write_ranks()

    def evaluated(self, means: dict[str, float], took_s: float) -> None:
        self._evaluate_s += took_s
        for totals in self._totals.values():
            totals.evaluate_s += took_s if totals.state == "training" else 0
        self._write({f"eval_{name}": value for name, value in means.items()}, aloud=True)

    def write_ranks(self) -> None:
        for rank, totals in self._totals.items():
            totals.state = self._coordinator.state_of(rank)
            if totals.state in ("training", "benched"):
                totals.left_s = None
            elif totals.left_s is None:
                totals.left_s = self._elapsed_s
        samples = sum(totals.samples for totals in self._totals.values())
        together, alone = self._speeds()
        line: dict[str, Any] = {
            "ranks": [self._row(rank, totals, samples) for rank, totals in self._totals.items()],
            "elapsed_s": self._elapsed_s,
            "generation": self._generation,
            "anchor": self._latest.get("anchor"),
            "divergence": self._latest.get("divergence"),
            "together_samples_per_s": together,
            "fastest_alone_samples_per_s": alone,
            "auto": self._auto_choice(),
            **self._coordinator.departures(),
        }
        write_line(**line)

    def summarise(self) -> None:
        together, alone = self._speeds()
        sent = sum(totals.bytes_sent for totals in self._totals.values())
        print(
            f"Trained for {show_duration(self._elapsed_s)} at {together:,.0f} samples a second, "
            f"sending {show_bytes(sent)}.",
            flush=True,
        )
        if len(self._totals) > 1 and alone > together and not self._auto_choice():
            print(f"The fastest rank alone would be quicker, at about {alone:,.0f} a second.", flush=True)

    def _add_reports(self, reports: list[Report]) -> None:
        exchanges_s = sum(map(min, zip(*(report.waits_s for report in reports), strict=False)))
        # Under async the ranks don't leave an exchange together, and each one's wait is its own.
        own_waits = self._spec.policy == "async"
        for report in reports:
            totals = self._totals[report.rank]
            totals.samples += report.samples
            totals.compute_s += report.compute_s
            totals.average_s += sum(report.waits_s) if own_waits else exchanges_s
            totals.bytes_sent = report.bytes_sent
            for name, total in {"loss": report.loss_sum, **report.figure_sums}.items():
                self._sums[name] += total
            self._loss_weight += report.loss_weight
        self._latest["lr"] = reports[0].lr
        if self._spec.policy in ("cadence", "async"):
            self._latest["anchor"] = self._progress.tuning.anchor
        for name in ("divergence", "error_norm"):
            if values := [value for report in reports if (value := getattr(report, name)) is not None]:
                self._latest[name] = max(values)

    def _write_point(self) -> None:
        means = {name: total / self._loss_weight for name, total in self._sums.items() if self._loss_weight}
        self._sums, self._loss_weight = defaultdict(float), 0.0
        last = self._progress.step == self._progress.total_steps
        self._write(means | self._latest, aloud=self._due("print", PRINT_EVERY_S) or last)

    def _write(self, values: dict[str, float], aloud: bool) -> None:
        step, total = self._progress.step, self._progress.total_steps
        write_line(step=step, total_steps=total, **{k: v for k, v in values.items() if math.isfinite(v)})
        if aloud:
            print(f"step {step}/{total}", *(f"{k} {v:.4g}" for k, v in values.items()), sep="  ", flush=True)

    def _due(self, what: str, every_s: float) -> bool:
        if due := time.monotonic() >= self._written_s[what] + every_s:
            self._written_s[what] = time.monotonic()
        return due

    def _speeds(self) -> tuple[float, float]:
        """Return samples a second of the whole job, and of its fastest rank while that computes."""
        all_totals, training_s = self._totals.values(), self._elapsed_s - self._evaluate_s
        together = sum(totals.samples for totals in all_totals) / training_s if training_s > 0 else 0.0
        return together, max((totals.samples_per_s for totals in all_totals), default=0.0)

    def _row(self, rank: int, totals: RankTotals, all_samples: int) -> dict[str, Any]:
        present_s = (self._elapsed_s if totals.left_s is None else totals.left_s) - totals.joined_s
        compute_s = totals.compute_s + totals.evaluate_s
        return {
            "rank": rank,
            "node": totals.node,
            "card": totals.card,
            "samples_per_s": totals.samples_per_s,
            "share": totals.samples / all_samples if all_samples else 0.0,
            "compute_s": compute_s,
            "average_s": totals.average_s,
            "idle_s": max(0.0, present_s - compute_s - totals.average_s),
            "bytes_sent": totals.bytes_sent,
            "alive": totals.left_s is None,
            "state": totals.state,
        }
