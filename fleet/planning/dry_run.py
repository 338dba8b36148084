"""Where and when a job would run, were it submitted.

With a long queue that takes the whole queue in memory. A production server then
leaves it to its planner's process, which has the queue already and holds up no request.
"""

import contextlib
import json
import secrets
import time
from dataclasses import replace

from django.conf import settings
from django.db.models import Q
from redis import RedisError

import scheduler
from fleet.accounts.models import User
from fleet.cluster import intervals, to_scheduler
from fleet.cluster.node_cache import load_fleet
from fleet.core import sql
from fleet.core.errors import Refusal
from fleet.jobs.models import Job
from fleet.messaging import redis_acl
from fleet.planning import forecasts, resource_requests, snapshots
from gpufleet import schemas
from gpufleet.fields import MAX_ID
from gpufleet.states import JobState
from gpufleet.units import show_size

LONG_QUEUE = 2000
PATIENCE_S, POLL_S = 30, 2
_SENT = ("owner_id", "kind", "spec", "request", "priority")


def _queue() -> str:
    return f"previews.{settings.HOME_ID}"


def of(job: Job) -> schemas.Preview:
    if settings.HAS_PLANNER_PROCESS and intervals.active_jobs() >= LONG_QUEUE:
        with contextlib.suppress(RedisError):
            return _ask(job)
    return _work_out(job)


def _ask(job: Job) -> schemas.Preview:
    reply_to = f"{_queue()}.{secrets.token_hex(8)}"
    question = json.dumps({"reply_to": reply_to, **{name: getattr(job, name) for name in _SENT}})
    redis_acl.client().rpush(_queue(), question)
    for _ in range(PATIENCE_S // POLL_S):
        if answer := redis_acl.client().blpop([reply_to], POLL_S):
            return schemas.Preview.model_validate_json(answer[1])
    redis_acl.client().lrem(_queue(), 1, question)
    raise Refusal("The server is too busy for a preview. Try again, or submit the job and ask why it waits.")


def answer_one() -> None:
    if question := redis_acl.client().blpop([_queue()], POLL_S):
        fields = json.loads(question[1])
        reply_to, job = fields.pop("reply_to"), Job(**fields)
        job.owner = sql.get(User, job.owner_id)
        answer = _work_out(job).model_dump_json()
        redis_acl.client().pipeline().rpush(reply_to, answer).expire(reply_to, PATIENCE_S).execute()


def _work_out(job: Job) -> schemas.Preview:
    now_s, work, after = time.time(), to_scheduler.work_of(job), list(job.parsed.after)
    snapshot, _ = snapshots.shared().take(load_fleet(), now_s)
    simulated = to_scheduler.runs_simulated(work.request, to_scheduler.real_card_types(snapshot.nodes))
    parents = sorted(set(after) - set(sql.column(Job, "pk", pk=after, state=JobState.SUCCEEDED)))
    newcomer = replace(
        to_scheduler.job_of(job, work),
        id=MAX_ID,
        estimate=snapshots.shared().history.remaining(work, now_s, simulated),
        held=to_scheduler.waits_for(parents),
        after=tuple(parents),
    )
    if len(snapshot.queued) < LONG_QUEUE:
        answer = scheduler.preview(snapshot, newcomer, now_s)
        explanation, eta = answer.explanation, schemas.Eta.model_validate(answer.eta, from_attributes=True)
    else:
        explanation, eta = _roughly(job, newcomer, snapshot, now_s)
    notes = []
    if job.kind in ("command", "ddp") and (
        learned := resource_requests.learned_memory(job, work.request, snapshot.nodes)
    ):
        sizes = {"vram": learned.vram_mb, "ram": learned.ram_mb}
        enough = " and ".join(f"{name}: {show_size(mb)}" for name, mb in sizes.items() if mb)
        notes.append(f"Earlier runs suggest {enough} ({learned.basis}).")
    return schemas.Preview(
        placement=to_scheduler.placement_of(explanation, to_scheduler.simulated_cards(snapshot.nodes)),
        eta=eta,
        notes=notes,
    )


def _roughly(
    job: Job, newcomer: scheduler.Job, snapshot: scheduler.Snapshot, now_s: float
) -> tuple[scheduler.Explanation, schemas.Eta]:
    """Playing a long queue forward takes seconds, so the start is that of the job which it would follow."""
    plan = scheduler.plan(replace(snapshot, queued=(*snapshot.queued, newcomer)), now_s, explain=[MAX_ID])
    starts = [start.explanation for start in plan.starts if start.job_id == MAX_ID]
    explanation = starts[0] if starts else plan.waits[0].explanation
    eta = schemas.Eta(start_p50_s=0, start_p90_s=0, basis="start: now")
    if not starts:
        queued = Job.objects.filter(state=JobState.QUEUED, forecast__start_p50__gt=0).order_by(
            "forecast__start_p50"
        )
        ahead = queued.filter(Q(priority__gt=job.priority) | Q(priority=job.priority, owner=job.owner))
        like = ahead.last() or queued.first()
        if like is None or newcomer.held or scheduler.check_fit(newcomer.request, snapshot.nodes):
            return explanation, schemas.Eta(basis="it is worked out once the job is in the queue")
        known = forecasts.eta_of(like, now_s, in_full=False)
        basis = f"start: roughly, with job {like.pk}"
        eta = schemas.Eta(start_p50_s=known.start_p50_s, start_p90_s=known.start_p90_s, basis=basis)
    if (run := newcomer.estimate) and eta.start_p50_s is not None:
        eta.finish_p50_s, eta.basis = eta.start_p50_s + run.p50_s, f"{eta.basis}; run time: {run.basis}"
        eta.finish_p90_s = None if eta.start_p90_s is None else eta.start_p90_s + run.p90_s
    return explanation, eta
