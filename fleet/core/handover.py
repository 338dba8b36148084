"""Letting a view leave its answer to the event loop, so that no thread waits for a worker or a job."""

from django.http import HttpRequest, HttpResponse

from fleet.core.body_limits import App


def to(request: HttpRequest, app: App) -> HttpResponse:
    """Have `app` answer the request, once Django has finished with it. The response returned is not sent."""
    request.META.get("asgi.scope", {}).get("handovers", []).append(app)
    return HttpResponse()
