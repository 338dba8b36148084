"""Rank 0's part of `policy: auto`: keeps the measurements, and says when to measure or choose again."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from statistics import median
from typing import Any

from ..timing import Report
from . import chooser
from .chooser import Choice, Figures, Forecast, Link, Problem, Speed
from .survey import Survey

TIMINGS_KEPT = 5
# A change must gain this much twice in a row, or this much at once.
SWITCH_GAIN, SURE_GAIN = 1.05, 1.5
# Going back to exact sync needs this share of the value, and leaving it this gain, so noise does neither.
RETURN_SHARE, LEAVE_GAIN = 0.93, 1.15
# A benched rank's speed is less sure than a working one's.
RECALL_GAIN = 1.15
MAX_DWELL_S = 60
# A benched node is given back after a twentieth of the job's remaining time, within these bounds.
RELEASE_AFTER_S = (3.0, 30.0)
TIMINGS_TO_RELEASE = 3
SURVEY_EVERY_S = 30
# Choosing and surveying each take at most this share of the time.
_OVERHEAD = 0.005
# A speed that is off by this factor has changed.
_CHANGED = 1.5


@dataclass
class _Trial:
    """How a way has done against its forecasts, and its ranks' speeds at the time."""

    sample_s: dict[int, float]
    ratios: deque[float] = field(default_factory=partial(deque, maxlen=TIMINGS_KEPT))


class Tuner:
    def __init__(self, problem: Problem, per_node: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.problem, self._per_node, self._clock = problem, per_node, clock
        self.account: dict[str, Any] | None = None
        """The last decision and its figures, as the job's page shows them."""
        self._timings: dict[int, deque[Sequence[float]]] = defaultdict(partial(deque, maxlen=TIMINGS_KEPT))
        self._ranks: dict[int, Speed] = {}
        self._links: dict[tuple[int, ...], dict[str, Link]] = {}
        self._trials: dict[Choice, _Trial] = {}
        self._proposed: Choice | None = None
        self._benched_s: dict[int, float] = {}
        self._rehearsals: dict[int, int] = defaultdict(int)
        self._switches = 0
        self._is_settled = self._is_surprised = False
        self._review_at_s = self._surveyed_s = self._survey_took_s = 0.0

    def knows(self, members: Sequence[int], backend: str) -> bool:
        """Tell whether these ranks and their link have been surveyed."""
        has_link = len(members) == 1 or backend in self._links.get(self._nodes_of(members), ())
        return has_link and all(rank in self._ranks for rank in members)

    def is_mixed(self, members: Sequence[int]) -> bool:
        return len({self._ranks[rank].device for rank in members}) > 1

    def wants_survey(self) -> bool:
        """Tell whether to measure the link again: now and then, and sooner if rounds take unexpected time."""
        since_s = self._clock() - self._surveyed_s
        due_s = max(SURVEY_EVERY_S, self._survey_took_s / _OVERHEAD)
        return since_s > (due_s / 5 if self._is_surprised else due_s)

    def surveyed(self, found: Survey) -> None:
        self._surveyed_s, self._survey_took_s, self._is_surprised = self._clock(), found.took_s, False
        for rank, device in found.devices.items():
            self._ranks[rank] = Speed(rank // self._per_node, device, 1, encode_s=found.encode_s[rank])
        if found.links:
            known = self._links.setdefault(self._nodes_of(list(found.devices)), {})
            slowdowns = [
                self._sum_s(link) / self._sum_s(known[one])
                for one, link in found.links.items()
                if one in known
            ]
            if slowdowns and _has_changed(slowdowns[0]):
                self._trials.clear()
                for one, link in known.items():
                    known[one] = Link(link.latency_s, link.bytes_per_s / slowdowns[0])
            known |= found.links
            if "server" not in found.links:
                # The server sends every byte twice: there, and then back.
                direct = found.links["collective"]
                known["server"] = Link(direct.latency_s, direct.bytes_per_s / 2)

    def timed(self, rank: int, speed: Sequence[float], is_rehearsal: bool = False) -> None:
        if speed:
            self._timings[rank].append(speed)
            self._rehearsals[rank] += is_rehearsal

    def timed_without_update(self, rank: int, sample_s: float) -> None:
        """Record a pass alone. The update is taken to have changed in step with it."""
        last_sample_s, last_update_s = self._timings[rank][-1]
        self.timed(rank, [sample_s, last_update_s * sample_s / last_sample_s])

    def observed(self, choice: Choice, reports: Sequence[Report], took_s: float) -> None:
        """Compare a round's time with its forecast, for the speeds that its ranks had in that round."""
        speeds, samples = {one.rank: one.speed for one in reports}, sum(one.samples for one in reports)
        if samples and all(speeds[rank] for rank in choice.workers):
            figures = self._figures(choice.workers, {rank: [speeds[rank]] for rank in choice.workers})
            computed_s = max(report.compute_s for report in reports)
            ratio = took_s / chooser.round_s(self.problem, figures, choice, samples, computed_s)
            now = {rank: speeds[rank][0] for rank in choice.workers}
            trial = self._trials.setdefault(choice.way, _Trial(now))
            self._is_surprised |= bool(trial.ratios) and _has_changed(ratio / median(trial.ratios))
            trial.sample_s = now
            trial.ratios.append(ratio)

    def open(self, able: Sequence[int], step: int) -> Choice:
        choice = chooser.opening(self.problem, self._figures(able, {}))
        self.account = self._describe(choice, step, [])
        return choice

    def review(self, current: Choice, able: Sequence[int], step: int, samples_left: int) -> Choice:
        """Return the way to train from here on, which is `current` unless another is clearly better."""
        began_s = self._clock()
        if began_s < self._review_at_s or not all(self._timings[rank] for rank in able):
            return current
        figures = self._figures(able, self._timings)
        options = chooser.forecasts(self.problem, figures)
        best, now = chooser.pick(options), chooser.forecast(self.problem, figures, current)
        is_better = self._is_better(best, now, figures, samples_left)
        is_sure = best.value >= SURE_GAIN * now.value or best.choice.way == self._proposed
        # A window that only timed the ranks is not worth repeating.
        is_sure |= not self._is_settled and current.policy != "sync"
        self._proposed = best.choice.way if is_better and not is_sure else None
        if self._proposed:
            return current
        chosen = best if is_better else now
        is_stale = self.account and self.account["ranks"] != list(current.workers)
        if is_better or is_stale or not self._is_settled:
            self.account = self._describe(chosen.choice, step, [chosen, *options])
        self._is_settled = True
        pause_s = (self._clock() - began_s) / _OVERHEAD
        if is_better:
            # Each change costs a new group, so a job that keeps changing its mind does so ever more seldom.
            self._switches += 1
            pause_s = min(MAX_DWELL_S, 2 ** min(self._switches, 10) / 4)
        self._review_at_s = self._clock() + pause_s
        self._note_benched(set(able) - set(chosen.choice.workers), samples_left / chosen.samples_per_s)
        return chosen.choice

    def spare_nodes(self) -> list[int]:
        """List the nodes whose ranks have all stayed benched, though they were timed again meanwhile."""
        nodes = sorted({rank // self._per_node for rank in self._benched_s} - {0})
        return [
            node
            for node in nodes
            if not self._proposed
            and all(
                self._benched_s.get(rank, math.inf) <= self._clock()
                and self._rehearsals[rank] >= TIMINGS_TO_RELEASE
                for rank in range(node * self._per_node, (node + 1) * self._per_node)
            )
        ]

    def _note_benched(self, ranks: set[int], left_s: float) -> None:
        """Record when each benched rank may be given back."""
        wait_s = min(max(left_s / 20, RELEASE_AFTER_S[0]), RELEASE_AFTER_S[1])
        for rank in ranks - self._benched_s.keys():
            self._rehearsals[rank] = 0
        self._benched_s = {rank: self._benched_s.get(rank, self._clock() + wait_s) for rank in ranks}

    def _is_better(self, best: Forecast, now: Forecast, figures: Figures, samples_left: int) -> bool:
        new, old = best.choice, now.choice
        if new == old:
            return False
        if set(new.members) - set(old.members):
            # A rank that returns is sent the model and the optimizer first.
            sending_s = 3 * chooser.exchange_s(self.problem, figures, replace(new, compression="none"))
            saved_s = samples_left / now.value - samples_left / best.value
            if saved_s < sending_s or best.value < RECALL_GAIN * now.value:
                return False
        if not self._is_settled and not old.is_exact:
            return True
        if new.is_exact and not old.is_exact:
            is_alone = len(old.workers) == 1
            return best.value >= (SWITCH_GAIN if is_alone else RETURN_SHARE) * now.value
        leaves_exact = old.is_exact and not new.is_exact and len(new.workers) > 1
        return best.value >= (LEAVE_GAIN if leaves_exact else SWITCH_GAIN) * now.value

    def _figures(self, able: Sequence[int], timings: Mapping[int, Sequence[Sequence[float]]]) -> Figures:
        speeds = {}
        for rank in {0, *able}:
            speeds[rank] = self._ranks[rank]
            if kept := timings.get(rank) or self._timings[rank]:
                sample_s, update_s = (median(column) for column in zip(*kept, strict=True))
                speeds[rank] = replace(speeds[rank], sample_s=max(sample_s, 1e-9), update_s=update_s)
        corrections = {
            way: median(trial.ratios)
            for way, trial in self._trials.items()
            if all(
                rank in speeds and not _has_changed(speeds[rank].sample_s / max(then_s, 1e-9))
                for rank, then_s in trial.sample_s.items()
            )
        }
        return Figures(speeds, sorted(able), self._links, corrections)

    def _describe(self, choice: Choice, step: int, options: Sequence[Forecast]) -> dict[str, Any]:
        """Return the fields of `schemas.AutoChoice`. The chosen way comes first among `options`."""
        kinds: dict[tuple[str, bool, bool], Forecast] = {}
        for one in [*options[:1], *sorted(options[1:], key=lambda one: -one.value)]:
            kinds.setdefault((one.choice.policy, one.choice.is_exact, len(one.choice.workers) == 1), one)
        widest = max(self._links, key=len, default=())
        speeds = self._figures([rank for one in options for rank in one.choice.workers], self._timings).speeds
        return _fields_of(choice) | {
            "step": step,
            "speeds": [
                {"rank": rank, "samples_per_s": self.problem.batch_size / one.step_s(self.problem.batch_size)}
                for rank, one in sorted(speeds.items())
                if self._timings[rank]
            ],
            "links": [{"backend": one, **asdict(link)} for one, link in self._links.get(widest, {}).items()],
            "model_bytes": 4 * self.problem.values,
            "options": [
                _fields_of(one.choice) | {"samples_per_s": one.samples_per_s, "worth": one.worth}
                for one in kinds.values()
            ],
        }

    def _nodes_of(self, ranks: Sequence[int]) -> tuple[int, ...]:
        return tuple(sorted({rank // self._per_node for rank in ranks}))

    def _sum_s(self, link: Link) -> float:
        return link.latency_s + 4 * self.problem.values / link.bytes_per_s


def _has_changed(ratio: float) -> bool:
    return not 1 / _CHANGED < ratio < _CHANGED


def _fields_of(choice: Choice) -> dict[str, Any]:
    return {
        "policy": choice.policy,
        "backend": choice.backend,
        "compression": choice.compression,
        "anchor": None if choice.policy == "sync" else choice.anchor,
        "ranks": list(choice.workers),
    }
