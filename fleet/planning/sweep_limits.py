"""Holding back the jobs of a sweep that are past its `max_parallel`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import scheduler
from fleet.jobs.models import Job, Sweep
from gpufleet.states import JobState


def applied(
    queued: dict[int, scheduler.Job], sweep_of: dict[int, int], nodes: Sequence[scheduler.Node]
) -> dict[int, scheduler.Job]:
    """Hold the jobs past their sweep's limit. For the forecast, each follows the one it should replace."""
    if not sweep_of:
        return queued
    capped = Sweep.objects.filter(jobs__state=JobState.QUEUED).exclude(max_parallel=None).distinct()
    caps = dict(capped.values_list("pk", "max_parallel"))
    lines: dict[int, list[int]] = defaultdict(list)
    running = Job.objects.filter(state=JobState.RUNNING, sweep__in=caps).order_by("pk")
    for pk, sweep_id in running.values_list("pk", "sweep"):
        lines[sweep_id].append(pk)
    in_service = [node for node in nodes if not node.unavailable]
    could_start = cache(lambda request: scheduler.check_fit(request, in_service) is None)
    ready = (pk for pk, sweep_id in sweep_of.items() if sweep_id in caps and not queued[pk].held)
    for pk in sorted(ready, key=lambda pk: (-queued[pk].priority, pk)):
        line, cap = lines[sweep_of[pk]], caps[sweep_of[pk]] or 1
        if len(line) < cap and not could_start(queued[pk].request):
            continue  # It must not keep a place from a job that could use it.
        if len(line) >= cap:
            held = f"Its sweep runs {cap} job{'s' * (cap > 1)} at a time, and it waits for its turn."
            queued[pk] = replace(queued[pk], held=held, after=(line[-cap],))
        line.append(pk)
    return queued
