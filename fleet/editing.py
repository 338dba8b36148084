"""Checking a change to a job: any setting while it is queued, and its time limit while it runs."""

import copy
import json
from typing import Any

from django.core.exceptions import PermissionDenied
from django.utils import timezone

from fleet import lifecycle, submission
from fleet.accounts.models import User
from fleet.core.errors import Refusal
from fleet.core.locking import exclusive
from fleet.jobs.models import Job, Launch
from fleet.jobs.models.jobs import ACTIVE
from fleet.lifecycle import edits, permissions
from fleet.planning import bookings
from gpufleet.errors import InvalidInput
from gpufleet.jobfile import with_changes
from gpufleet.spec import JobSpec
from gpufleet.states import JobState
from gpufleet.sweeps import as_text
from gpufleet.units import exact_duration

_FIXED = ("kind", "sweep")
_FIXED_IN_A_SWEEP = ("project", "after")
# A project's admin may change these. The others decide what runs in the owner's name.
_OF_MANAGERS = ("resources", "time_limit", "priority", "start_at", "preemptible")


def edit(job: Job, by: User, changes: dict[str, Any]) -> None:
    """Change a job in place. It keeps its id, its place in the queue and the jobs that run after it."""
    if not job.active:
        raise Refusal(f"Job {job.pk} has ended. `gpufleet rerun {job.pk} KEY=VALUE` submits a changed copy.")
    if not changes:
        raise InvalidInput(("", 'Name a setting to change, such as {"resources.vram": "8GiB"}.'))
    changed = with_changes(job.spec, changes)
    keys = {key for key in {*changed, *job.spec} if changed.get(key) != job.spec.get(key)}
    keys |= changes.keys() & {"priority"}
    if fixed := sorted(keys.intersection(_FIXED + _FIXED_IN_A_SWEEP * bool(job.sweep_id))):
        raise InvalidInput((fixed[0], f"can't be changed in this job; `gpufleet rerun {job.pk}` can"))
    if not job.is_owned_by(by) and (others := sorted(keys.difference(_OF_MANAGERS))):
        raise PermissionDenied(f"Only {job.owner}, or an admin, may change {others[0]} of job {job.pk}.")
    spec, what = JobSpec.parse(changed), ", ".join(_in_words(*change) for change in changes.items())[:1000]
    if job.state == JobState.RUNNING:
        new = _with_time_limit(job, by, spec, keys)
        with exclusive():
            bookings.check_longer(job, "time_limit", spec.time_limit)
            edits.apply(job, new, by, what)
        return
    new, notes = _queued_draft(job, by, spec, keys)
    with exclusive():
        _check_no_cycle(job, set(spec.parents) - set(job.parsed.parents))
        edits.apply(job, new, by, what, notes)


def extend(job: Job, by: User, more_s: float) -> None:
    """Add to a hold's time, unless that takes it into another's booking or past its node's hours."""
    if job.state == JobState.QUEUED and job.parsed.booked_until:
        edit(job, by, {"time_limit": exact_duration((job.parsed.time_limit or 0) + more_s)})
        return
    with exclusive():
        job = Job.objects.get(pk=job.pk)
        if not job.handler.runs_code:
            bookings.check_longer(job, "by", (job.parsed.time_limit or 0) + more_s)
        lifecycle.extend(job, by, more_s)


def resume(job: Job, by: User) -> None:
    """Let a paused job start. Raise `Clash` for a booking whose time has since been taken."""
    if job.paused and job.state == JobState.QUEUED and job.parsed.booked_until:
        bookings.offer_for(job)
    lifecycle.set_paused(job, by, False)


def _in_words(key: str, value: Any) -> str:
    return f"{key} removed" if value is None else f"{key} is {json.dumps(as_text(value))[1:-1]:.100}"


def _queued_draft(job: Job, by: User, spec: JobSpec, keys: set[str]) -> submission.Draft:
    priority = spec.priority if "priority" in keys else job.priority
    if priority > job.priority:
        permissions.check_priority(by, priority)
    # The owner's rights count, but for a priority that is settled above.
    owner = copy.copy(job.owner)
    owner.only_project, owner.max_priority = by.only_project, 100
    new, notes = submission.checked_draft(owner, spec)
    new.priority = priority
    if job.sweep_id and "name" not in keys:
        new.name, new.is_named = job.name, job.is_named
    if job.retries_used and "resources" not in keys:  # A retry may have raised its memory.
        new.request |= {key: job.request[key] for key in ("vram_mb", "ram_mb", "exclusive")}
    told = set(job.events.values_list("text", flat=True))
    return new, [note for note in notes if note not in told]


def _with_time_limit(job: Job, by: User, spec: JobSpec, keys: set[str]) -> Job:
    if others := sorted(keys - {"time_limit"}):
        raise Refusal(f"Job {job.pk} is running, so only its time_limit can change, and not {others[0]}.")
    launches = list(Launch.objects.holding().filter(attempts__job=job).select_related("node"))
    if not launches or any(launch.stop_reason for launch in launches):
        raise Refusal(f"Job {job.pk} is ending, so its time limit no longer counts.")
    since = job.limit_counts_from
    used_s = (timezone.now() - since).total_seconds() if since else 0
    if spec.time_limit and spec.time_limit <= used_s:
        advice = f"a limit counts from the start, {used_s:,.0f} s ago; give a longer one, or cancel the job"
        raise InvalidInput(("time_limit", f"is over already: {advice}"))
    if not job.handler.runs_code:
        permissions.check_time_held(by, "time_limit", (spec.time_limit or 0) - used_s)
    elif older := [
        one.node for one in launches if one.node.facts and not one.node.facts.get("keeps_workdir")
    ]:
        raise Refusal(f"The worker on {older[0]} is too old to change a limit. An admin can upgrade it.")
    new = copy.copy(job)
    new.spec, new.parsed = spec.to_json(), spec
    return new


def _check_no_cycle(job: Job, ancestors: set[int]) -> None:
    seen: set[int] = set()
    while ancestors := ancestors - seen:
        if job.pk in ancestors:
            raise InvalidInput(("after", f"job {job.pk} would wait for itself; name other jobs"))
        seen |= ancestors
        waiting = Job.objects.filter(pk__in=ancestors, state__in=ACTIVE).only("spec")
        ancestors = {pk for one in waiting for pk in one.parsed.parents}
