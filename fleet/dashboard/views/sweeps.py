"""The pages for sweeps, and the data for charts of several jobs' metrics."""

from django.http import HttpRequest, HttpResponse, JsonResponse

from fleet.accounts.auth import person
from fleet.api import sweeps as sweeps_api
from fleet.dashboard.views.filters import Window, is_id
from fleet.dashboard.views.live import render_live
from fleet.jobs.metrics import samples
from fleet.jobs.models import Job, Sweep
from fleet.serializers.sweep_serializer import show_sweep, summarise
from gpufleet.sweeps import label

CURVES = 16
COLUMNS = 6
POINTS = 400


def sweep(request: HttpRequest, sweep_id: int) -> HttpResponse:
    row, user = sweeps_api.any_sweep(sweep_id), person(request)
    shown = show_sweep(row, user, request.GET.get("sort", "")[:200])
    board = shown.leaderboard
    params = list(dict.fromkeys(key for one in board for key in one.params))
    names = shown.metric_names
    by = (shown.sorted_by or "").removeprefix("-")
    metrics = [name for at, name in enumerate(names) if at < COLUMNS or name == by]
    page = Window.of(request, "jobs", board, 100)
    context = {
        "sweep": shown,
        "params": params,
        "metrics": metrics,
        "rows": [
            (
                one,
                [one.params.get(key, "") for key in params],
                one.value_of(by),
                [one.value_of(name) for name in metrics if name != by],
            )
            for one in page.rows
        ],
        "pages": page,
        "by": by,
        "more_metrics": [name for name in names if name not in metrics],
        "manages": row.is_managed_by(user),
        "acts": row.is_owned_by(user),
        "best": next((one for one in board if one.job_id == shown.best_job_id), None),
        "charted": sorted(one.job_id for one in board[:CURVES]),
    }
    return render_live(request, "sweep", context)


def sweeps(request: HttpRequest) -> HttpResponse:
    page = Window.of(request, "sweeps", Sweep.objects.select_related("owner").order_by("-pk"), 20)
    return render_live(request, "sweeps", {"pages": page, "sweeps": summarise(page.rows, person(request))})


def curves(request: HttpRequest) -> HttpResponse:
    """Return steps and values as JSON, by metric and job, downsampled to what a chart can show."""
    ids = [int(word) for word in request.GET.get("jobs", "").split(",")[:CURVES] if is_id(word)]
    jobs = Job.objects.filter(pk__in=ids).prefetch_related("attempts__launches").order_by("pk")
    found = [job for job in jobs if job.is_open_to(person(request))]
    series: dict[str, dict[int, list[tuple[float, float]]]] = {}
    for job in found:
        launch = job.latest and next(iter(job.latest.launches.all()), None)
        points = samples.points_of(launch.pk) if launch else []
        summary = job.latest.metrics if job.latest else {}
        for name in (*summary.get("latest", ()), *summary.get("non_finite", ())):
            pairs = samples.curve(points, name)
            series.setdefault(name, {})[job.pk] = pairs[:: -(len(pairs) // POINTS + 1)][::-1]
    labels = {job.pk: f"#{job.pk} {label(job.params) or job.name[:30]}" for job in found}
    return JsonResponse({"labels": labels, "series": series})
