"""The routes for the usage report, the price of energy and Prometheus metrics."""

from django.http import HttpRequest, HttpResponse
from ninja import Query, Router

from fleet.accounts.auth import admin
from fleet.core.pagination import answers_with, responses
from fleet.reports import energy_price, prometheus, usage
from gpufleet import schemas

router = Router(tags=["reports"])


class Grouped(usage.Period):
    by: usage.By = "user"


@router.get("/usage", response=responses(schemas.Usage))
def get_usage(request: HttpRequest, query: Query[Grouped]) -> schemas.Usage:
    """GPU-hours, energy and waits. Time on simulated cards has rows of its own."""
    return usage.report(query, query.by)


@router.get("/usage.csv", response=responses(None), openapi_extra=answers_with("text/csv"))
def get_usage_csv(request: HttpRequest, query: Query[Grouped]) -> HttpResponse:
    report = usage.report(query, query.by)
    name = f"usage-by-{report.by}-{report.since}-to-{report.until}.csv"
    headers = {"Content-Disposition": f'attachment; filename="{name}"'}
    return HttpResponse(usage.as_csv(report), content_type="text/csv; charset=utf-8", headers=headers)


@router.get("/energy-price", response=responses(schemas.EnergyPrice))
def get_energy_price(request: HttpRequest) -> schemas.EnergyPrice:
    return energy_price.current()


@router.put("/energy-price", response=responses(schemas.EnergyPrice))
def set_energy_price(request: HttpRequest, body: energy_price.NewPrice) -> schemas.EnergyPrice:
    """Reports cost all energy at this price, that of earlier days too."""
    return energy_price.change(admin(request), body)


@router.get("/metrics", response=responses(None), openapi_extra=answers_with("text/plain"))
def get_prometheus_metrics(request: HttpRequest) -> HttpResponse:
    """For Prometheus to scrape. A viewer's token will do."""
    return HttpResponse(prometheus.render(), content_type="text/plain; version=0.0.4; charset=utf-8")
