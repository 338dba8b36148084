"""The page that compares predicted waits and run times with actual ones."""

import math
import statistics
from dataclasses import dataclass
from functools import cached_property

from django.http import HttpRequest, HttpResponse

from fleet.dashboard.views.live import render_live
from fleet.jobs.models import Attempt
from gpufleet.states import JobState, Reason

RECENT = 500
# A job that started at once was never waiting, and would make the predictions look better than they are.
WAITED_FROM_S = 5.0
_AXIS_S = (1, 10, 60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 60 * 86400)


@dataclass(frozen=True)
class Prediction:
    job_id: int
    p50_s: float
    p90_s: float
    actual_s: float


@dataclass(frozen=True)
class Comparison:
    title: str
    simulated: bool
    predictions: list[Prediction]

    @property
    def within_2x_pct(self) -> float:
        close = (one.actual_s / 2 <= one.p50_s <= one.actual_s * 2 for one in self.predictions)
        return 100 * statistics.mean(close)

    @property
    def under_p90_pct(self) -> float:
        return 100 * statistics.mean(one.actual_s <= one.p90_s for one in self.predictions)

    @property
    def median_error_s(self) -> float:
        return statistics.median(abs(one.p50_s - one.actual_s) for one in self.predictions)

    @cached_property
    def _top_s(self) -> int:
        longest_s = max(max(one.p50_s, one.actual_s) for one in self.predictions)
        return next((tick_s for tick_s in _AXIS_S[2:] if tick_s >= longest_s), _AXIS_S[-1])

    def _place(self, seconds: float) -> float:
        """Return the position of a duration on the logarithmic axis, from 0 to 100."""
        return round(min(100, 100 * math.log(max(1, seconds)) / math.log(self._top_s)), 1)

    @property
    def points(self) -> list[tuple[Prediction, float, float]]:
        return [(one, self._place(one.p50_s), 100 - self._place(one.actual_s)) for one in self.predictions]

    @property
    def ticks(self) -> list[tuple[int, float, float]]:
        return [(s, self._place(s), 100 - self._place(s)) for s in _AXIS_S if s <= self._top_s]

    @property
    def band(self) -> str:
        """Return the corners of the area within a factor of two, as SVG points."""
        step = self._place(2)
        return f"0,100 0,{100 - step} {100 - step},0 100,0 100,{step} {step},100"


def accuracy(request: HttpRequest) -> HttpResponse:
    attempts = list(Attempt.objects.exclude(started_at=None).select_related("job").order_by("-pk")[:RECENT])
    comparisons = []
    for simulated in (False, True):
        for title, predict in (("Run time", _run_prediction), ("Wait until the start", _wait_prediction)):
            predictions = [predict(attempt) for attempt in attempts if attempt.simulated == simulated]
            if any(predictions):
                comparisons.append(Comparison(title, simulated, list(filter(None, predictions))))
    return render_live(request, "accuracy", {"comparisons": comparisons, "recent": RECENT})


def _run_prediction(attempt: Attempt) -> Prediction | None:
    if attempt.state != JobState.SUCCEEDED or attempt.quoted_p50_s is None or attempt.duration_s is None:
        return None
    # A hold or a session lasts as long as someone wants it, and a sweep stops its losers on purpose.
    if attempt.job.handler.is_open_ended or attempt.job.reason == Reason.STOPPED_EARLY:
        return None
    p50_s = attempt.quoted_p50_s
    return Prediction(attempt.job_id, p50_s, attempt.quoted_p90_s or p50_s, attempt.duration_s)


def _wait_prediction(attempt: Attempt) -> Prediction | None:
    quote = attempt.job.quote
    waited_s = attempt.placed_at.timestamp() - quote["at"] if quote else 0
    # A start that its owner chose was no prediction.
    if attempt.number > 1 or waited_s < WAITED_FROM_S or attempt.job.spec.get("start_at"):
        return None
    p50_s, p90_s = quote["start_p50"] - quote["at"], (quote["start_p90"] or quote["start_p50"]) - quote["at"]
    return Prediction(attempt.job_id, p50_s, p90_s, waited_s)
