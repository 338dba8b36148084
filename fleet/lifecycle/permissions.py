"""Whether a person may have what a job asks for."""

from django.conf import settings

import scheduler
from fleet.accounts.auth import VIEWERS_LOOK
from fleet.accounts.models import User
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.core import sql
from fleet.core.errors import NotAllowed, Refusal
from fleet.jobs import project_names
from fleet.jobs.models import Job, Project
from fleet.jobs.storage import uploads
from gpufleet.spec import JobSpec
from gpufleet.states import Reason
from gpufleet.units import show_duration


def check_project(user: User, name: str) -> Project | None:
    """Return the project, if it exists yet, or raise `NotAllowed`."""
    if user.read_only:
        raise NotAllowed(("", VIEWERS_LOOK))
    if user.only_project not in ("", name):
        raise NotAllowed(("project", f"this token is limited to {user.only_project}; name that, or none"))
    project = sql.first(Project, name=name)
    if project and not project.takes_jobs_of(user):
        advice = "ask an admin of it to make you one"
        raise NotAllowed(("project", f"{name} takes only its members' jobs; {advice}"))
    if project is None:
        project_names.check_may_create(name)
    return project


def may_run(user: User, project: Project) -> bool:
    """Tell whether jobs that the person has queued in the project may still start."""
    return user.is_active and not user.read_only and project.takes_jobs_of(user)


def check_priority(user: User, priority: int) -> None:
    if priority > user.highest_priority:
        raise NotAllowed(("priority", f"yours go up to {user.highest_priority}; an admin can raise that"))


def check_time_held(user: User, field: str, left_s: float) -> None:
    if left_s > settings.MAX_HOLD_S and not user.is_superuser:
        most = show_duration(settings.MAX_HOLD_S)
        raise NotAllowed((field, f"a hold may reach {most} ahead at most; extend it as its end comes near"))


def priority_of(user: User, spec: JobSpec) -> int:
    """Return a job's priority, or refuse it. By default it is no higher than its owner may have."""
    if "priority" not in spec.model_fields_set:
        return min(spec.priority, user.highest_priority)
    check_priority(user, spec.priority)
    return spec.priority


def check_again(job: Job) -> None:
    """Raise `UserError` if an ended job may not be queued again, as things stand now."""
    if not job.owner.is_active:
        raise Refusal(f"Job {job.pk} is of {job.owner}, who is switched off. Rerun it as your own.")
    check_project(job.owner, job.project.name)
    uploads.renew(job.parsed)
    if job.spec_problem:
        raise Refusal(job.spec_problem)
    job.handler.check(job)
    # Only one that never started can have ended for want of a node.
    if job.reason == Reason.SETUP_FAILED and not (job.started_at or job.parsed.wait_for_hardware):
        try:
            request = to_scheduler.read_request(job.request)
        except (KeyError, TypeError):
            raise Refusal(f"The stored request of job {job.pk} can't be read. Submit it again.") from None
        if misfit := scheduler.check_fit(request, to_scheduler.nodes_of(load_fleet())):
            raise Refusal(f"{misfit.message} Rerun job {job.pk} with other resources.")
