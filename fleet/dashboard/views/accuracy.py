"""What was quoted, against what happened."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property

from django.http import HttpRequest, HttpResponse

from fleet.dashboard.views.live import render_live
from fleet.jobs.models import Attempt
from gpufleet.states import JobState

RECENT = 500
# A job that started at once was never waiting, and would flatter the figures.
WAITED_FROM_S = 5.0
_AXIS_S = (1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 60 * 86400)


@dataclass(frozen=True)
class Quote:
    job_id: int
    p50_s: float
    p90_s: float
    actual_s: float


@dataclass(frozen=True)
class Comparison:
    title: str
    simulated: bool
    quotes: list[Quote]

    @property
    def within_2x_pct(self) -> float:
        return 100 * statistics.mean(
            quote.actual_s / 2 <= quote.p50_s <= quote.actual_s * 2 for quote in self.quotes
        )

    @property
    def under_p90_pct(self) -> float:
        return 100 * statistics.mean(quote.actual_s <= quote.p90_s for quote in self.quotes)

    @property
    def median_error_s(self) -> float:
        return statistics.median(abs(quote.p50_s - quote.actual_s) for quote in self.quotes)

    @cached_property
    def _top_s(self) -> int:
        longest_s = max(max(quote.p50_s, quote.actual_s) for quote in self.quotes)
        return next((tick_s for tick_s in _AXIS_S[2:] if tick_s >= longest_s), _AXIS_S[-1])

    def _place(self, seconds: float) -> float:
        """0 to 100, on a logarithmic axis."""
        return round(min(100, 100 * math.log(max(1, seconds)) / math.log(self._top_s)), 1)

    @property
    def points(self) -> list[tuple[Quote, float, float]]:
        return [(quote, self._place(quote.p50_s), 100 - self._place(quote.actual_s)) for quote in self.quotes]

    @property
    def ticks(self) -> list[tuple[int, float, float]]:
        return [(s, self._place(s), 100 - self._place(s)) for s in _AXIS_S if s <= self._top_s]

    @property
    def band(self) -> str:
        """The corners of the area within a factor of two."""
        step = self._place(2)
        return f"0,100 0,{100 - step} {100 - step},0 100,0 100,{step} {step},100"


def accuracy(request: HttpRequest) -> HttpResponse:
    attempts = list(Attempt.objects.exclude(started_at=None).select_related("job").order_by("-pk")[:RECENT])
    comparisons = [
        Comparison(title, simulated, quotes)
        for simulated in (False, True)
        for title, quote_of in (("Run time", _run_quote), ("Wait until the start", _wait_quote))
        if (
            quotes := [
                q for attempt in attempts if attempt.simulated == simulated and (q := quote_of(attempt))
            ]
        )
    ]
    return render_live(request, "accuracy", {"comparisons": comparisons, "recent": RECENT})


def _run_quote(attempt: Attempt) -> Quote | None:
    if attempt.state != JobState.SUCCEEDED or attempt.quoted_p50_s is None or attempt.duration_s is None:
        return None
    return Quote(
        attempt.job_id, attempt.quoted_p50_s, attempt.quoted_p90_s or attempt.quoted_p50_s, attempt.duration_s
    )


def _wait_quote(attempt: Attempt) -> Quote | None:
    quote = attempt.job.quote
    if (
        attempt.number > 1
        or not quote
        or (waited_s := attempt.placed_at.timestamp() - quote["at"]) < WAITED_FROM_S
    ):
        return None
    p50_s = quote["start_p50"] - quote["at"]
    return Quote(attempt.job_id, p50_s, (quote["start_p90"] or quote["start_p50"]) - quote["at"], waited_s)
