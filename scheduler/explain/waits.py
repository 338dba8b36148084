"""Explanations of why jobs wait. They describe the end of a pass, so the next pass says the same."""

from dataclasses import replace

from ..cycle import Cycle
from ..feasibility import misfit_on
from ..matching import Constraints, Matcher
from ..model import Booking, Job
from ..node_arrays import Floats, Ints
from ..results import Explanation, Wait
from .format import count, describe_place, describe_request, listed
from .rejections import Cause, Rejections
from .suggestions import with_suggestion

_DEFERRED = Explanation("Many jobs are starting at once; this one is looked at in a moment.")
_SIZE_PENDING = "No job is stopped for it, and no room is reserved, until its memory has been estimated."
_BE_GONE_SOONER = (
    "It would start now if it were preemptible, or had a time limit that ends, with its grace, "
    "before the room is booked or its lending hours end."
)


def explain_booking(booking: Booking, obstacle: str) -> Explanation:
    """Say where and when a booking is, and what may make it late."""
    if not booking.allocations:
        return Explanation(f"It is to run {booking.period}, but has no place. {obstacle}")
    summary = f"Booked on {describe_place(booking.allocations)}, {booking.period}."
    nodes = tuple(part.node for part in booking.allocations)
    return Explanation(summary + f" It may start late. {obstacle}" * bool(obstacle), nodes)


class WaitExplainer:
    """Explains waits, once for equal constraints. After `detailed` of those, the rest get one sentence."""

    def __init__(self, cycle: Cycle, detailed: int) -> None:
        self._cycle, self._detailed = cycle, detailed
        self._room = cycle.reservations.lasting_room()
        self._known: dict[Constraints, tuple[str, Explanation]] = {}
        self._plain: dict[str, Explanation] = {}

    def explain(self, job: Job, *, reached: bool = True) -> Wait:
        cycle = self._cycle
        if booking := cycle.cluster.calendar.bookings.get(job.id):
            return Wait(job.id, "held", explain_booking(booking, cycle.obstacles.get(job.id, "")))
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
        if job.size_pending:
            waiting = f"Waiting for {describe_request(job.request)}."
            return Wait(job.id, "resources", self._sentence(f"{waiting} {_SIZE_PENDING}"))
        constraints = cycle.constraints(job)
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
        matcher = cycle.cluster.matcher(cycle.cluster.constraints(job, 1.0, cycle.outlook.for_job(job)))
        explanation = self._in_detail(matcher, Rejections(matcher, cycle, room))
        summary = f"{explanation.summary} Room is reserved for it on {self._names(cycle.reserved[job.id])}."
        return self._advised(replace(explanation, summary=summary), matcher, room)

    def _explain_constraints(self, constraints: Constraints) -> tuple[str, Explanation]:
        if len(self._known) >= self._detailed:
            return "resources", Explanation(f"Waiting for {describe_request(constraints.request)}.")
        cycle = self._cycle
        matcher = cycle.cluster.matcher(constraints)
        rejections = Rejections(matcher, cycle, self._room)
        explanation = self._in_detail(matcher, rejections)
        if matcher.fits(cycle.cluster.capacity.room):
            helps = cycle.reservations.longest_backfill_s(matcher) > 0
            backfill = (
                "With a time limit that ends before the reservation begins, it would start now." * helps
            )
            return "behind", with_suggestion(replace(explanation, suggestion=backfill), matcher, self._room)
        explanation = self._advised(explanation, matcher, self._room)
        if misfit := misfit_on(matcher.fleet, constraints.request):
            return "impossible", replace(explanation, summary=misfit.message)
        return "resources", explanation

    def _advised(self, explanation: Explanation, matcher: Matcher, room: Floats) -> Explanation:
        """Add a suggestion: to be gone sooner if that is enough, or else to ask for less."""
        cycle, constraints = self._cycle, matcher.constraints
        brief = cycle.outlook.for_job(Job(0, preemptible=True)) if constraints.off_limits else None
        if constraints.off_limits and cycle.cluster.matcher(constraints._replace(off_limits=brief)).fits(
            room
        ):
            return replace(explanation, suggestion=_BE_GONE_SOONER)
        return with_suggestion(explanation, matcher, room)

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
