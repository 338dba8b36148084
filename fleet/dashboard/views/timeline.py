"""The timeline page: past, running and forecast jobs on each card, with bookings and lending hours."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from django.db.models import F, Q
from django.db.models.functions import Coalesce
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.safestring import SafeString

from fleet.accounts.auth import person
from fleet.accounts.models import User
from fleet.cluster import lending
from fleet.cluster.node_cache import load_fleet
from fleet.cluster.node_state import NodeView
from fleet.dashboard.views.fleet import NODES_SHOWN, node_window
from fleet.dashboard.views.live import render_live
from fleet.jobs.models import Attempt, Job
from fleet.serializers import job_serializer
from gpufleet.states import JobState, NodeState

SPANS_S = {"10 min": 600, "1 h": 3600, "6 h": 6 * 3600, "24 h": 86400, "7 d": 7 * 86400, "30 d": 30 * 86400}
PAST_SHARE = 1 / 3
MAX_JOBS = 500
MAX_LISTED = 50
# For each span, the time between two ticks.
TICK_S = dict(zip(SPANS_S.values(), (120, 600, 3600, 3 * 3600, 86400, 5 * 86400), strict=True))
_Place = tuple[str, int | None]


@dataclass
class Bar:
    job_id: int
    kind: str
    start_s: float
    end_s: float | None
    """None where there is no estimate."""
    left: float = 0
    width: float = 0
    lane: int = 0

    def html(self, job: Job, viewer: User) -> str:
        """Render the bar. A template would be too slow for a thousand of them."""
        name, endless = job.name_for(viewer), self.end_s is None
        return format_html(
            '<a class="span {}" href="/jobs/{}" style="{}" title="{}">{}</a>',
            self.kind + " endless" * endless,
            self.job_id,
            f"left: {self.left:.2f}%; width: {self.width:.2f}%; --lane: {self.lane}",
            f"#{self.job_id} {name}, {job.owner}: {self.kind}" + ", its end is unknown" * endless,
            "✕ " * (self.kind == JobState.FAILED) + f"#{self.job_id} {name}",
        )


def timeline(request: HttpRequest) -> HttpResponse:
    now_s = time.time()
    booked = sorted(Job.bookings().only("spec", "booking", "state")[:MAX_JOBS], key=_start_s)
    span_s = SPANS_S.get(request.GET.get("span", "")) or _span_that_fits(now_s, booked)
    from_s = now_s - span_s * PAST_SHARE
    bars: dict[_Place, list[Bar]] = defaultdict(list)
    views = load_fleet()
    nodes = node_window(request, views)
    shown = {view.node.name: view.node.pk for view in nodes.rows}
    for place, bar in (*_placed(list(shown.values()), from_s, now_s), *_forecast(now_s), *_booked(booked)):
        bar.left = max(0, 100 * (bar.start_s - from_s) / span_s)
        bar.width = min(100, 100 * ((bar.end_s or float("inf")) - from_s) / span_s) - bar.left
        if place[0] in shown and bar.left < 100 and bar.width >= 0:
            bars[place].append(bar)
    named = Job.objects.select_related("owner").only("name", "is_named", "project", "owner__username")
    jobs = named.in_bulk({bar.job_id for found in bars.values() for bar in found})
    viewer = person(request)
    rows = [row for view in nodes.rows for row in _rows(view, bars, jobs, viewer, from_s, span_s)]
    next_hour = timezone.localtime(timezone.now() + timedelta(hours=1)).replace(minute=0)
    unplaced = Q(forecast__places=[]) | Q(forecast={})
    context = {
        "rows": rows,
        "nodes": nodes,
        "is_large": len(views) > NODES_SHOWN,
        "spans": SPANS_S,
        "span_s": span_s,
        "from_s": int(from_s),
        "next_hour": next_hour.isoformat("T", "minutes"),
        "bookings": job_serializer.show_rows([job.pk for job in booked[:MAX_LISTED]], viewer),
        "most_bookings": MAX_LISTED,
        "has_loans": any(row["unlent"] for row in rows),
        "now_left": 100 * PAST_SHARE,
        "ticks": list(_ticks(from_s, span_s)),
        "unknown": Job.objects.filter(unplaced, state=JobState.QUEUED, booking={}).count(),
    }
    return render_live(request, "timeline", context)


def _rows(
    view: NodeView,
    bars: dict[_Place, list[Bar]],
    jobs: dict[int, Job],
    viewer: User,
    from_s: float,
    span_s: int,
) -> Iterator[dict[str, object]]:
    """Yield a row for each of a node's cards, and one for its CPU jobs if it has any, or has no card."""
    name, unlent = view.node.name, list(_unlent(view, from_s + span_s * PAST_SHARE, from_s, span_s))
    bookable = view.state == NodeState.ONLINE and view.node.owner_id in (None, viewer.pk)
    of_node = {"node": name, "unlent": unlent, "state": view.state, "bookable": bookable}
    cards = [(card.gpu, bars[name, card.gpu.index]) for card in view.cards]
    for gpu, found in cards + ([(None, bars[name, None])] if bars[name, None] or not cards else []):
        lanes = _assign_lanes(found)
        drawn = SafeString("".join(bar.html(jobs[bar.job_id], viewer) for bar in found))
        yield {**of_node, "gpu": gpu, "bars": drawn, "lanes": lanes}


def _span_that_fits(now_s: float, booked: list[Job]) -> int:
    """Return the shortest span that is three times as long as the median running job, and shows a booking."""
    running = Job.objects.filter(state=JobState.RUNNING).values_list("forecast", "started_at")[:MAX_JOBS]
    lengths = sorted((f.get("finish_p50") or now_s) - (at.timestamp() if at else now_s) for f, at in running)
    typical_s = lengths[len(lengths) // 2] if lengths else 0
    least_s = max(min(3 * typical_s, SPANS_S["7 d"]), 2 * (_start_s(booked[0]) - now_s) if booked else 0)
    return next((span_s for span_s in SPANS_S.values() if span_s >= least_s), max(SPANS_S.values()))


def _ticks(from_s: float, span_s: int) -> Iterator[tuple[float, datetime]]:
    """Yield round times of the reader's day with their places in percent, clear of the edge and of "now"."""
    moment = timezone.localtime(datetime.fromtimestamp(from_s, UTC)).replace(hour=0, minute=0, second=0)
    while (left := 100 * (moment.timestamp() - from_s) / span_s) < 90:
        if left >= 0 and abs(left - 100 * PAST_SHARE) > 9:
            yield left, moment
        moment += timedelta(seconds=TICK_S[span_s])


def _start_s(booking: Job) -> float:
    return booking.parsed.start_at.timestamp() if booking.parsed.start_at else 0


def _booked(bookings: list[Job]) -> Iterator[tuple[_Place, Bar]]:
    """Yield a bar for each card of each booking that has not started."""
    for job in bookings:
        if job.state == JobState.QUEUED and (until := job.parsed.booked_until):
            for node, cards, *_ in job.booking.get("place", ()):
                for index, *_ in cards or [[None]]:
                    yield (node, index), Bar(job.pk, "booked", _start_s(job), until.timestamp())


def _unlent(view: NodeView, now_s: float, from_s: float, span_s: float) -> Iterator[tuple[float, float]]:
    """Yield the left edge and the width, in percent, of each coming period in which a node is not lent."""
    if not lending.is_borrowed(view.node):
        return
    closes_s, last_s = now_s, from_s + span_s
    for start_s, end_s in (*lending.loan_of(view, now_s).hours, (last_s, last_s)):
        if (length_s := min(start_s, last_s) - closes_s) > 0:
            yield 100 * (closes_s - from_s) / span_s, 100 * length_s / span_s
        closes_s = max(closes_s, end_s)


def _placed(nodes: list[int], from_s: float, now_s: float) -> Iterator[tuple[_Place, Bar]]:
    """Yield a bar for each card of each running or recently ended attempt on these nodes."""
    # Adding 0 keeps SQLite off the nodes' index, by which it would read every launch that they ever had.
    there = Attempt.objects.alias(node=F("launches__node__pk") + 0).filter(node__in=nodes)
    ended = there.filter(ended_at__gt=datetime.fromtimestamp(from_s, UTC)).order_by("-ended_at")
    running = there.filter(state=JobState.RUNNING).order_by()
    ids = [pk for rows in (running, ended) for pk in rows.values_list("pk", flat=True)[:MAX_JOBS]]
    card = Coalesce("launches__reservations__gpu__index", "launches__base_launch__reservations__gpu__index")
    columns = ("launches__node__name", "job", "state", "placed_at", "ended_at", "job__forecast__finish_p50")
    rows = Attempt.objects.filter(pk__in=ids).values_list(*columns, card)
    for node, job_id, state, placed_at, ended_at, expected_s, index in rows:
        end_s = ended_at.timestamp() if ended_at else expected_s and max(expected_s, now_s)
        yield (node, index), Bar(job_id, state, placed_at.timestamp(), end_s)


def _forecast(now_s: float) -> Iterator[tuple[_Place, Bar]]:
    """Yield a bar for each card that a queued job is forecast to get."""
    queued = Job.objects.filter(state=JobState.QUEUED, booking={}).order_by("forecast__start_p50")
    for pk, forecast in queued.values_list("pk", "forecast")[:MAX_JOBS]:
        for node, indices in forecast["places"] if forecast.get("start_p50") else []:
            for index in indices or [None]:
                start_s = max(now_s, forecast["start_p50"])
                yield (node, index), Bar(pk, "forecast", start_s, forecast["finish_p50"])


def _assign_lanes(bars: list[Bar]) -> int:
    """Put bars that overlap into separate lanes, and return the number of lanes."""
    ends: list[float] = []
    for bar in sorted(bars, key=lambda bar: bar.left):
        # Forecasts are stored to within 5%, so back-to-back jobs may overlap slightly.
        slack = 0.05 * max(0, bar.left - 100 * PAST_SHARE) + 0.2
        bar.lane = next((lane for lane, end in enumerate(ends) if end <= bar.left + slack), len(ends))
        ends[bar.lane : bar.lane + 1] = [bar.left + bar.width]
    return max(1, len(ends))
