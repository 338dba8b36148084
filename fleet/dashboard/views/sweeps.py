from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import redirect
from django.views.decorators.http import require_POST

from fleet.accounts.auth import person
from fleet.dashboard.views.live import render_live
from fleet.jobs import streams, sweeps_api
from fleet.jobs.models import Job
from fleet.jobs.sweeps import show_sweep
from gpufleet.sweeps import label

CURVES = 16
POINTS = 400
MOST_READ = 20_000


def sweep(request: HttpRequest, sweep_id: int) -> HttpResponse:
    shown = show_sweep(sweeps_api.any_sweep(sweep_id), person(request), request.GET.get("sort", "")[:200])
    board = shown.leaderboard
    params = list(dict.fromkeys(key for one in board for key in one.params))
    metrics = list(dict.fromkeys(name for one in board for name in one.metrics))[:8]
    context = {
        "sweep": shown,
        "params": params,
        "metrics": metrics,
        "rows": [
            (one, [one.params.get(key, "") for key in params], [one.metrics.get(name) for name in metrics])
            for one in board
        ],
        "best": board[0] if board and (shown.sorted_by or "") in board[0].metrics else None,
        "charted": sorted(one.job_id for one in board[:CURVES]),
    }
    return render_live(request, "sweep", context)


@require_POST
def cancel(request: HttpRequest, sweep_id: int) -> HttpResponse:
    sweeps_api.cancel_sweep(request, sweep_id)
    return redirect("sweep", sweep_id)


def curves(request: HttpRequest) -> HttpResponse:
    """For each metric, each of the jobs' steps and values, thinned to what a chart can show."""
    ids = [int(word) for word in request.GET.get("jobs", "").split(",")[:CURVES] if is_id(word)]
    jobs = Job.objects.filter(pk__in=ids).prefetch_related("attempts__launches").order_by("pk")
    found = [job for job in jobs if job.is_open_to(person(request))]
    series: dict[str, dict[int, list[tuple[float, float]]]] = {}
    for job in found:
        launch = job.latest and next(iter(job.latest.launches.all()), None)
        points = streams.sample_metrics(launch.pk, MOST_READ) if launch else []
        for name in job.latest.metrics.get("latest", ()) if job.latest else ():
            pairs = [
                (streams.number(point, "step") or number, value)
                for number, point in enumerate(points, start=1)
                if (value := streams.number(point, name)) is not None
            ]
            series.setdefault(name, {})[job.pk] = pairs[:: -(len(pairs) // POINTS + 1)][::-1]
    labels = {job.pk: f"#{job.pk} {label(job.params) or job.name[:30]}" for job in found}
    return JsonResponse({"labels": labels, "series": series})


def is_id(word: str) -> bool:
    return word.isascii() and word.isdigit() and len(word) < 18
