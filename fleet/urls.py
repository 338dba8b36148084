from django.contrib import admin
from django.urls import include, path
from django.views.generic import RedirectView

from fleet.api.root import api, metrics, no_such_route
from fleet.server.health import healthz, readyz

admin.site.site_header = admin.site.site_title = "gpufleet admin"

urlpatterns = [
    path("healthz", healthz),
    path("readyz", readyz),
    path("metrics", metrics),
    path("api/v1/", api.urls),
    path("api/<path:route>", no_such_route),
    path("openai/v1/", include("fleet.api.openai")),
    path("admin", RedirectView.as_view(url="/admin/")),
    path("admin/", admin.site.urls),
    path("", include("fleet.accounts.urls")),
    path("", include("fleet.dashboard.urls")),
]
