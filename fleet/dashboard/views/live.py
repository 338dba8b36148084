"""Rendering pages that refresh parts of themselves."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render

from fleet.cluster import intervals

_OF_THE_WHOLE_FLEET = ("fleet", "jobs", "timeline")


def render_live(
    request: HttpRequest, page: str, context: dict[str, Any], parts: tuple[str, ...] = ("live",)
) -> HttpResponse:
    """Render the whole page or, for `?part=NAME`, only the region that an open page is refreshing."""
    pause_s = intervals.page_pause_s() * (2 if page in _OF_THE_WHOLE_FLEET else 1)
    part = request.GET.get("part")
    template = f"dashboard/{page}_{part}.html" if part in parts else f"dashboard/{page}.html"
    return render(request, template, {**context, "page": page, "pause_ms": round(1000 * pause_s)})
