"""What the kinds of job that test nodes have in common, and asking for such a job."""

from collections.abc import Sequence
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ValidationError

import scheduler
from fleet import submission
from fleet.accounts.models import User
from fleet.cluster import reservations
from fleet.cluster.node_cache import load_node
from fleet.cluster.node_state import NodeView
from fleet.core.blobs import blob_path
from fleet.core.errors import NotAllowed, Refusal
from fleet.inventory.models import Node
from fleet.jobs.kind import JobKind
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.jobs import ACTIVE
from fleet.jobs.storage import artifacts
from gpufleet import wire
from gpufleet.diagnostics_spec import REPORT_FILE
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec
from gpufleet.units import MIB

Report = TypeVar("Report", bound=BaseModel)


class DiagnosticKind(JobKind):
    tests_nodes = name_is_public = is_open_ended = True
    keeps_workdir = saves_shards = False
    usual_s: ClassVar[float]
    """About how long it takes."""

    def views_of(self, spec: JobSpec) -> list[NodeView]:
        """Return the nodes to test, or raise `InvalidInput` if one is unknown."""
        views = []
        for name in self.targets(spec).nodes:
            if not (node := Node.objects.filter(name__iexact=name, retired_at=None).first()):
                raise InvalidInput((spec.kind, f"there is no node {name}; `gpufleet nodes` lists them"))
            views.append(load_node(node))
        return views

    def check(self, job: Job) -> None:
        if not job.owner.is_superuser:
            raise NotAllowed(("kind", "only an admin may test nodes; ask one"))
        for view in self.views_of(job.parsed):
            if why := reservations.why_untestable(view):
                raise Refusal(f"{view.node} can't be tested now: {why}.")

    def cpus_on(self, views: Sequence[NodeView]) -> float:
        """Return the least that it needs of each node. The planner gives it more, if more is free."""
        return min(1, *(view.cpus or 1 for view in views))

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], None]:
        return (f"{spec.kind}:",), None

    def time_left(self, time_limit_s: float | None, elapsed_s: float) -> scheduler.Estimate:
        most_s = max(1, (time_limit_s or self.usual_s) - elapsed_s)
        usual_s = min(most_s, max(1, self.usual_s - elapsed_s))
        return scheduler.Estimate(usual_s, most_s, "what such a test usually takes, and its time limit")


def report_of(launch: Launch, model: type[Report]) -> Report | None:
    """Read the report that a launch left. None if there is none that can be read."""
    path = artifacts.stored_path(launch, REPORT_FILE)
    file = launch.artifacts.filter(area=wire.OUTPUT, path=path, size_bytes__lt=MIB).first()
    try:
        return model.model_validate_json(blob_path(file.sha256).read_bytes()) if file else None
    except (OSError, ValidationError):
        return None


def request(by: User, jobs: Sequence[dict[str, Any]]) -> list[Job]:
    """Queue tests, once all have been checked. One that is queued or running already is not repeated."""
    specs = [JobSpec.parse(job) for job in jobs]
    for spec in specs:
        submission.checked_draft(by, spec)
    active = list(Job.objects.filter(state__in=ACTIVE, owner=by, kind__in={spec.kind for spec in specs}))
    return [
        next((job for job in active if job.spec == spec.to_json()), None) or submission.submit(by, spec)
        for spec in specs
    ]
