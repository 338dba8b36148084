"""The URLs of the pages."""

from django.urls import path
from django.views.generic import RedirectView

from fleet.dashboard.views import (
    account,
    accuracy,
    adapters,
    administration,
    files,
    fleet,
    jobs,
    nodes,
    reports,
    submit,
    sweeps,
    timeline,
)

urlpatterns = [
    path("", fleet.fleet, name="fleet"),
    path("nodes", RedirectView.as_view(pattern_name="fleet")),
    path("add-node", nodes.add_node, name="add-node"),
    path("nodes/<str:name>", nodes.node, name="node"),
    path("nodes/<str:name>/history", nodes.node_history, name="node-history"),
    path("nodes/<str:name>/operate", nodes.operate, name="operate"),
    path("jobs", jobs.queue, name="jobs"),
    path("jobs/<int:job_id>", jobs.job, name="job"),
    path("jobs/<int:job_id>/files", files.browse, name="files"),
    path("jobs/<int:job_id>/open", jobs.open_service, name="open-service"),
    path("jobs/<int:job_id>/examples", jobs.examples, name="examples"),
    path("submit", submit.submit, name="submit"),
    path("submit/preview", submit.preview, name="preview"),
    path("sweeps/<int:sweep_id>", sweeps.sweep, name="sweep"),
    path("sweeps", sweeps.sweeps, name="sweeps"),
    path("curves", sweeps.curves, name="curves"),
    path("adapters", adapters.adapters, name="adapters"),
    path("adapters/compare", adapters.compare, name="compare"),
    path("adapters/<int:adapter_id>", adapters.adapter, name="adapter"),
    path("adapters/<int:adapter_id>/act", adapters.act, name="act-on-adapter"),
    path("timeline", timeline.timeline, name="timeline"),
    path("accuracy", accuracy.accuracy, name="accuracy"),
    path("reports", reports.reports, name="reports"),
    path("projects", administration.projects, name="projects"),
    path("projects/<str:name>", administration.project, name="project"),
    path("datasets", administration.datasets, name="datasets"),
    path("people", administration.people, name="people"),
    path("destinations", administration.destinations, name="destinations"),
    path("audit", administration.audit, name="audit"),
    path("account", account.account, name="account"),
]
