from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.inventory import pace


def render_live(
    request: HttpRequest, page: str, context: dict[str, Any], parts: tuple[str, ...] = ("live",)
) -> HttpResponse:
    """The whole page; or, for `?part=NAME`, just the region that an open page is refreshing."""
    part = request.GET.get("part")
    template = f"dashboard/{page}_{part}.html" if part in parts else f"dashboard/{page}.html"
    return render(request, template, {**context, "page": page, "pause_ms": round(1000 * pace.page_pause_s())})
