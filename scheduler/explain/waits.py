"""Why a job waits, as of the end of a pass: the next pass sees the same room, so it says the same."""

from dataclasses import replace

from .. import wording
from ..cycle import Cycle
from ..demand import Ask, Demand
from ..feasibility import misfit_on
from ..fleet import Ints
from ..model import Job
from ..results import Explanation, Wait
from .rejections import Cause, Rejections
from .suggestions import suggest

_DEFERRED = Explanation("Many jobs are starting at once; this one is looked at in a moment.")


class WaitExplainer:
    """Equal asks share one explanation. After `detailed` different ones, the rest get a single sentence."""

    def __init__(self, cycle: Cycle, detailed: int) -> None:
        self._cycle, self._detailed = cycle, detailed
        self._room = cycle.holds.lasting_room()
        self._known: dict[Ask, tuple[str, Explanation]] = {}
        self._plain: dict[str, Explanation] = {}

    def explain(self, job: Job, *, reached: bool = True) -> Wait:
        cycle = self._cycle
        if job.held:
            return Wait(job.id, "held", self._sentence(job.held))
        if not reached:
            return Wait(job.id, "deferred", _DEFERRED)
        if job.id in cycle.over_quota:
            return Wait(job.id, "quota", self._sentence(cycle.over_quota[job.id]))
        if job.id in cycle.claims:
            where = self._names(cycle.claims[job.id].columns)
            return Wait(
                job.id,
                "preempting",
                self._sentence(f"It starts on {where} as soon as the jobs being stopped there have exited."),
            )
        ask = cycle.cluster.ask(job, cycle.book.most_part(job) if job.project in cycle.book.quotas else 1.0)
        if job.id in cycle.reserved:
            return Wait(job.id, "reserved", self._next_in_line(job))
        known = self._known.get(ask)
        if known is None:
            known = self._known[ask] = self._explain_ask(ask)
        return Wait(job.id, *known)

    def _sentence(self, summary: str) -> Explanation:
        if summary not in self._plain:
            self._plain[summary] = Explanation(summary)
        return self._plain[summary]

    def _names(self, columns: Ints) -> str:
        return wording.listed([self._cycle.cluster.fleet.nodes[column].name for column in sorted(columns)])

    def _next_in_line(self, job: Job) -> Explanation:
        cycle = self._cycle
        # Its own reservation is no obstacle to it.
        room = self._room.copy()
        mine = [column for column, holder in cycle.holds.holder.items() if holder == job.id]
        room[:, mine] = cycle.cluster.ledger.room[:, mine]
        demand = cycle.cluster.demand(cycle.cluster.ask(job))
        explanation = self._in_detail(demand, Rejections(demand, cycle.holds, room))
        summary = f"{explanation.summary} Room is reserved for it on {self._names(cycle.reserved[job.id])}."
        return replace(explanation, summary=summary, suggestion=suggest(demand, room))

    def _explain_ask(self, ask: Ask) -> tuple[str, Explanation]:
        if len(self._known) >= self._detailed:
            return "resources", Explanation(f"Waiting for {wording.wanted(ask.request)}.")
        cycle = self._cycle
        demand = cycle.cluster.demand(ask)
        rejections = Rejections(demand, cycle.holds, self._room)
        explanation = self._in_detail(demand, rejections)
        if demand.fits(cycle.cluster.ledger.room):
            helps = cycle.holds.longest_backfill_s(demand) > 0
            backfill = (
                "With a time limit that ends before the reservation begins, it would start now." * helps
            )
            return "behind", replace(explanation, suggestion=suggest(demand, self._room) or backfill)
        explanation = replace(explanation, suggestion=suggest(demand, self._room))
        if misfit := misfit_on(demand.fleet, ask.request):
            return "impossible", replace(explanation, summary=misfit.message)
        return "resources", explanation

    def _in_detail(self, demand: Demand, rejections: Rejections) -> Explanation:
        most = demand.fleet.settings.max_candidates
        shown = rejections.nearest(most, fitting=True)
        candidates = [rejections.candidate(column) for column in shown]
        summary = f"Waiting for {wording.wanted(demand.request)}."
        if with_room := int((rejections.causes == Cause.FITS).sum()):
            summary += f" There is room on {wording.count(with_room, 'node')}."
        for column in rejections.nearest(1, fitting=False):
            summary += f" {rejections.sentence(column)}"
        if demand.gpus == 1:
            for column, first in zip(shown, list(candidates), strict=True):
                if len(candidates) < most:
                    candidates += rejections.other_cards(column, first.gpu)[: most - len(candidates)]
        others = rejections.in_bulk(shown)
        return Explanation(summary, (), tuple(candidates), others and f"Other nodes: {others}.")
