"""A dry run: where and when a job would start, were it submitted."""

import time
from dataclasses import replace

from django.db.models import Q

import scheduler
from fleet.cluster import to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.core import sql
from fleet.jobs.models import Job
from fleet.jobs.models.jobs import ACTIVE
from fleet.planning import bookings, forecasts, resource_requests, snapshots
from gpufleet import schemas
from gpufleet.fields import MAX_ID
from gpufleet.states import JobState
from gpufleet.units import show_size

LONG_QUEUE = 2000


def of(job: Job) -> schemas.Preview:
    """Preview a job that is sized but not saved."""
    if job.parsed.booked_until:
        return _of_booking(job)
    now_s, work, spec = time.time(), to_scheduler.work_of(job), job.parsed
    snapshot, _ = snapshots.shared().take(load_fleet(), now_s, project=spec.project)
    simulated = to_scheduler.runs_simulated(work.request, to_scheduler.real_card_types(snapshot.nodes))
    to_succeed = set(spec.after) - set(sql.column(Job, "pk", pk=spec.after, state=JobState.SUCCEEDED))
    to_end = set(sql.column(Job, "pk", pk=spec.after_any, state=ACTIVE))
    estimate = snapshots.shared().history.remaining(work, now_s, simulated, kind=job.handler)
    new_job = replace(to_scheduler.job_of(job, work), id=MAX_ID, estimate=estimate)
    new_job = to_scheduler.waiting(new_job, to_succeed, to_end, spec.start_at, now_s)
    if len(snapshot.queued) < LONG_QUEUE:
        answer = scheduler.preview(snapshot, new_job, now_s)
        explanation, eta = answer.explanation, schemas.Eta.model_validate(answer.eta, from_attributes=True)
    else:
        explanation, eta = _roughly(job, new_job, snapshot, now_s)
    notes, learns_memory = [], not (job.handler.is_open_ended or job.handler.sizes_itself)
    if learns_memory and (learned := resource_requests.learned_memory(job, work.request, snapshot.nodes)):
        sizes = {"vram": learned.vram_mb, "ram": learned.ram_mb}
        enough = " and ".join(f"{name}: {show_size(mb)}" for name, mb in sizes.items() if mb)
        notes.append(f"Earlier runs suggest {enough} ({learned.basis}).")
    placement = to_scheduler.placement_of(explanation, to_scheduler.simulated_cards(snapshot.nodes))
    return schemas.Preview(placement=placement, eta=eta, notes=notes)


def _of_booking(job: Job) -> schemas.Preview:
    offer, now_s = bookings.offer_for(job), time.time()
    booking, explanation = offer.booking, scheduler.explain_booking(offer.booking, offer.obstacle)
    start_s, end_s = max(booking.start_s - now_s, 0), booking.end_s - now_s
    eta = schemas.Eta(start_p50_s=start_s, finish_p50_s=end_s, finish_p90_s=end_s, basis="its booking")
    eta.start_p90_s = None if offer.obstacle else start_s
    return schemas.Preview(placement=to_scheduler.placement_of(explanation, frozenset()), eta=eta, notes=[])


def _roughly(
    job: Job, new_job: scheduler.Job, snapshot: scheduler.Snapshot, now_s: float
) -> tuple[scheduler.Explanation, schemas.Eta]:
    """Take the start from the job that this one would follow, as simulating a long queue takes seconds."""
    plan = scheduler.plan(replace(snapshot, queued=(*snapshot.queued, new_job)), now_s, explain=[MAX_ID])
    starts = [start.explanation for start in plan.starts if start.job_id == MAX_ID]
    explanation = starts[0] if starts else plan.waits[0].explanation
    eta = schemas.Eta(start_p50_s=0, start_p90_s=0, basis="start: now")
    if not starts:
        by_start = Job.objects.order_by("forecast__start_p50")
        queued = by_start.filter(state=JobState.QUEUED, forecast__start_p50__gt=0)
        ahead = queued.filter(Q(priority__gt=job.priority) | Q(priority=job.priority, owner=job.owner))
        like = ahead.last() or queued.first()
        if like is None or new_job.held or scheduler.check_fit(new_job.request, snapshot.nodes):
            return explanation, schemas.Eta(basis="it is worked out once the job is in the queue")
        known = forecasts.eta_of(like, now_s, in_full=False)
        basis = f"start: roughly, with job {like.pk}"
        eta = schemas.Eta(start_p50_s=known.start_p50_s, start_p90_s=known.start_p90_s, basis=basis)
    if (run := new_job.estimate) and eta.start_p50_s is not None:
        eta.finish_p50_s, eta.basis = eta.start_p50_s + run.p50_s, f"{eta.basis}; run time: {run.basis}"
        eta.finish_p90_s = None if eta.start_p90_s is None else eta.start_p90_s + run.p90_s
    return explanation, eta
