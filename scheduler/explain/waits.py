"""Explanations of why jobs wait. They describe the end of a pass, so the next pass says the same."""

from dataclasses import replace

from ..cycle import Cycle
from ..feasibility import misfit_on
from ..matching import Constraints, Matcher
from ..model import Job
from ..node_arrays import Ints
from ..results import Explanation, Wait
from .format import count, describe_request, listed
from .rejections import Cause, Rejections
from .suggestions import with_suggestion

_DEFERRED = Explanation("Many jobs are starting at once; this one is looked at in a moment.")


class WaitExplainer:
    """Explains waits, once for equal constraints. After `detailed` of those, the rest get one sentence."""

    def __init__(self, cycle: Cycle, detailed: int) -> None:
        self._cycle, self._detailed = cycle, detailed
        self._room = cycle.reservations.lasting_room()
        self._known: dict[Constraints, tuple[str, Explanation]] = {}
        self._plain: dict[str, Explanation] = {}

    def explain(self, job: Job, *, reached: bool = True) -> Wait:
        cycle = self._cycle
        if job.held:
            return Wait(job.id, "held", self._sentence(job.held))
        if not reached:
            return Wait(job.id, "deferred", _DEFERRED)
        if job.id in cycle.over_quota:
            return Wait(job.id, "quota", self._sentence(cycle.over_quota[job.id]))
        if job.id in cycle.preemptions:
            where = self._names(cycle.preemptions[job.id].columns)
            return Wait(
                job.id,
                "preempting",
                self._sentence(f"It starts on {where} as soon as the jobs being stopped there have exited."),
            )
        constraints = cycle.cluster.constraints(
            job, cycle.quota_usage.most_part(job) if job.project in cycle.quota_usage.quotas else 1.0
        )
        if job.id in cycle.reserved:
            return Wait(job.id, "reserved", self._explain_reserved(job))
        known = self._known.get(constraints)
        if known is None:
            known = self._known[constraints] = self._explain_constraints(constraints)
        return Wait(job.id, *known)

    def _sentence(self, summary: str) -> Explanation:
        if summary not in self._plain:
            self._plain[summary] = Explanation(summary)
        return self._plain[summary]

    def _names(self, columns: Ints) -> str:
        return listed([self._cycle.cluster.fleet.nodes[column].name for column in sorted(columns)])

    def _explain_reserved(self, job: Job) -> Explanation:
        cycle = self._cycle
        # The job may use the room that is reserved for it.
        room = self._room.copy()
        mine = [column for column, holder in cycle.reservations.reserved_for.items() if holder == job.id]
        room[:, mine] = cycle.cluster.capacity.room[:, mine]
        matcher = cycle.cluster.matcher(cycle.cluster.constraints(job))
        explanation = self._in_detail(matcher, Rejections(matcher, cycle.reservations, room))
        summary = f"{explanation.summary} Room is reserved for it on {self._names(cycle.reserved[job.id])}."
        return with_suggestion(replace(explanation, summary=summary), matcher, room)

    def _explain_constraints(self, constraints: Constraints) -> tuple[str, Explanation]:
        if len(self._known) >= self._detailed:
            return "resources", Explanation(f"Waiting for {describe_request(constraints.request)}.")
        cycle = self._cycle
        matcher = cycle.cluster.matcher(constraints)
        rejections = Rejections(matcher, cycle.reservations, self._room)
        explanation = self._in_detail(matcher, rejections)
        if matcher.fits(cycle.cluster.capacity.room):
            helps = cycle.reservations.longest_backfill_s(matcher) > 0
            backfill = (
                "With a time limit that ends before the reservation begins, it would start now." * helps
            )
            return "behind", with_suggestion(replace(explanation, suggestion=backfill), matcher, self._room)
        explanation = with_suggestion(explanation, matcher, self._room)
        if misfit := misfit_on(matcher.fleet, constraints.request):
            return "impossible", replace(explanation, summary=misfit.message)
        return "resources", explanation

    def _in_detail(self, matcher: Matcher, rejections: Rejections) -> Explanation:
        most = matcher.fleet.settings.max_candidates
        shown = rejections.nearest(most, fitting=True)
        candidates = [rejections.candidate(column) for column in shown]
        summary = f"Waiting for {describe_request(matcher.request)}."
        if with_room := int((rejections.causes == Cause.FITS).sum()):
            summary += f" There is room on {count(with_room, 'node')}."
        for column in rejections.nearest(1, fitting=False):
            summary += f" {rejections.sentence(column)}"
        if matcher.gpus == 1:
            for column, first in zip(shown, list(candidates), strict=True):
                if len(candidates) < most:
                    candidates += rejections.other_cards(column, first.gpu)[: most - len(candidates)]
        others = rejections.counts_by_cause(shown)
        return Explanation(summary, (), tuple(candidates), others and f"Other nodes: {others}.")
