"""What a batch script waits for: the jobs of --dependency, and the time of --begin."""

import contextlib
import re
from datetime import datetime, time, timedelta, tzinfo

from fleet.accounts.models import User
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import ACTIVE
from gpufleet.slurm.values import refusal

_KEYS = {"afterok": "after", "afterany": "after_any"}
_UNITS_S = {"": 1, "second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 7 * 86400}
_TIMES_OF_DAY = {"midnight": "00:00", "noon": "12:00", "fika": "15:00", "teatime": "16:00"}


def dependencies(given: str, user: User, job_name: str) -> dict[str, list[int]]:
    """Return the job's `after` and `after_any`."""
    found: dict[str, list[int]] = {}
    for term in given.split(","):
        kind, *ids = ("afterany", term) if re.fullmatch("[0-9_]+", term) else term.split(":")
        if term == "singleton":
            alike = Job.objects.filter(owner=user, state__in=ACTIVE, spec__slurm__job_name=job_name)
            found.setdefault("after_any", []).extend(alike.values_list("pk", flat=True))
        elif kind in _KEYS and ids and all(re.fullmatch("[0-9]{1,17}(_[0-9]{1,9})?", one) for one in ids):
            found.setdefault(_KEYS[kind], []).extend(pk for one in ids for pk in _jobs_of(one, given))
        else:
            advice = "gpufleet has afterok:ID, afterany:ID and singleton, joined by commas; use one of those"
            raise refusal("dependency", given, advice)
    return {key: sorted(set(ids)) for key, ids in found.items() if ids}


def _jobs_of(named: str, given: str) -> list[int]:
    """Return the jobs behind an id. That of an array's first job stands for all, and `ID_N` for one."""
    pk, _, task = named.partition("_")
    first = Job.objects.filter(pk=pk, spec__slurm__has_key="array_task").exclude(sweep=None).first()
    tasks = (
        dict(first.sweep.jobs.values_list("pk", "spec__slurm__array_task")) if first and first.sweep else {}
    )
    if not task:
        return list(tasks) if tasks and min(tasks) == int(pk) else [int(pk)]
    if not (found := [one for one, index in tasks.items() if index == int(task)]):
        raise refusal("dependency", given, f"job {pk} is no array with a task {task}; check the id")
    return found


def begin(given: str, zone: tzinfo) -> datetime:
    """Read a start time, as a person in `zone` means it."""
    now, text = datetime.now(zone).replace(microsecond=0), _TIMES_OF_DAY.get(given.lower(), given.lower())
    if found := re.fullmatch(r"now(?:\+([0-9]{1,6})(second|minute|hour|day|week|)s?)?", text):
        return now + timedelta(seconds=min(int(found[1] or 0) * _UNITS_S[found[2] or ""], 10**9))
    if text in ("today", "tomorrow"):
        return datetime.combine(now.date() + timedelta(days=text == "tomorrow"), time(), zone)
    with contextlib.suppress(ValueError):
        if re.fullmatch("[0-9]{1,2}(:[0-9]{2}){1,2}", text):
            today = datetime.combine(now.date(), time(*map(int, text.split(":"))), zone)  # type: ignore[arg-type]
            return today + timedelta(days=today < now)
        moment = datetime.fromisoformat(given)
        return moment if moment.tzinfo else moment.replace(tzinfo=zone)
    raise refusal("begin", given, "is not a time; write now+2hours, 18:00, tomorrow or 2030-01-31T18:00")
