"""Giving each service a port of the server's, and telling who may use it."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from django.conf import settings
from django.utils import timezone

from fleet import lifecycle
from fleet.accounts import audit
from fleet.accounts.models import User
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.jobs import ACTIVE
from fleet.services.models import Address
from gpufleet import wire
from gpufleet.jobfile import with_changes
from gpufleet.service_spec import ServiceSpec
from gpufleet.states import LaunchState, Role
from gpufleet.tunnel.stream import TunnelError


def give(job: Job) -> bool:
    """Give the job a port unless it has one: that which has been out of use longest. Call under the lock."""
    given = {one.port: one for one in Address.objects.filter(port__in=settings.SERVICE_PORTS)}
    if any(one.job_id == job.pk for one in given.values()):
        return True
    in_use = set(Address.objects.filter(job__state__in=ACTIVE).values_list("port", flat=True))
    free = [port for port in settings.SERVICE_PORTS if port not in in_use]
    Address.objects.filter(job=job).delete()
    if free:
        port = min(free, key=lambda port: given[port].given_at.timestamp() if port in given else 0)
        Address(port=port, job=job, given_at=timezone.now()).save()
    return bool(free)


def url_of(port: int, host: str = "") -> str:
    """Return a service's URL, on the server's public host unless another is given as in a Host header."""
    public = urlsplit(settings.PUBLIC_URL)
    name = urlsplit(f"//{host or public.netloc}").hostname or "localhost"
    return f"{public.scheme or 'http'}://{f'[{name}]' if ':' in name else name}:{port}/"


def urls_of(jobs: Sequence[Job]) -> dict[int, str]:
    return {
        job: url_of(port) for job, port in Address.objects.filter(job__in=jobs).values_list("job", "port")
    }


def is_ready(launch: Launch) -> bool:
    return (
        launch.state == LaunchState.RUNNING and wire.READY_NOTICE in launch.notices and not launch.stop_reason
    )


def share_of(job: Job) -> str:
    return (job.parsed.service or ServiceSpec()).share


def is_usable_by(job: Job, user: User) -> bool:
    is_member = not user.read_only and user.project_roles.get(job.project_id) in (Role.MEMBER, Role.ADMIN)
    return job.is_owned_by(user) or (share_of(job) == "project" and is_member and job.is_open_to(user))


def may_use(job: Job, user: User) -> None:
    if not is_usable_by(job, user):
        remedy = f"They can open it to the members of {job.project} with `gpufleet share {job.pk}`."
        if share_of(job) == "project":
            remedy = f"It is open to the members of {job.project}; ask to become one."
        raise TunnelError(f"Job {job.pk} belongs to {job.owner}. {remedy}", 403)


def share(job: Job, by: User, with_whom: str) -> None:
    """Set who may use a service. Those who no longer may are cut off within seconds."""
    if not job.handler.has_port:
        raise Refusal(f"Job {job.pk} is no service, so it has no address to share.")
    with exclusive():
        spec = Job.objects.values_list("spec", flat=True).get(pk=job.pk)
        Job.objects.filter(pk=job.pk).update(spec=with_changes(spec, {"service.share": with_whom}))
        did = f"Shared with the members of {job.project}" if with_whom == "project" else "Made private"
        lifecycle.record(job.pk, "notice", f"{did} by {by}.")
        audit.record(by, f"Job {job.pk}: {did}")
