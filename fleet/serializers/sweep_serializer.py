"""Sweeps and their leaderboards as the API shows them, and their losses for early stopping."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterable
from uuid import UUID

from fleet.accounts.models import User
from fleet.inventory.models import Node
from fleet.jobs.kind import kind_named
from fleet.jobs.models import Attempt, Job, Sweep
from fleet.jobs.models.jobs import ACTIVE
from fleet.planning import forecasts
from fleet.serializers import job_serializer
from gpufleet import schemas
from gpufleet.ranking import default_metric, direction_of
from gpufleet.states import JobState

_CANNOT_WIN = (JobState.FAILED, JobState.CANCELLED)

_PeerLosses = dict[str, dict[str, float]]


def show_sweep(sweep: Sweep, viewer: User, sort: str | None = None) -> schemas.Sweep:
    """Serialize a sweep with its leaderboard. `sort` is a metric; a leading minus puts the worst first."""
    shown, is_open = summarise([sweep], viewer)[0], sweep.is_open_to(viewer)
    shown.leaderboard = board = _standings(sweep) if is_open else []
    goal, names = sweep.spec.get("goal", {}) if is_open else {}, shown.metric_names
    shown.sorted_by = sort or goal.get("metric") or default_metric(names)
    if shown.sorted_by:
        metric = shown.sorted_by.removeprefix("-")
        shown.direction = goal["direction"] if metric == goal.get("metric") else direction_of(metric)
        sign = -1 if shown.direction == "max" else 1
        rivals = [one for one in board if metric in one.metrics and one.state not in _CANNOT_WIN]
        if rivals and shown.direction:
            shown.best_job_id = min(rivals, key=lambda one: sign * one.metrics[metric]).job_id
        sign *= 1 if metric == shown.sorted_by else -1
        board.sort(key=lambda one: sign * one.metrics[metric] if metric in one.metrics else math.inf)
        board.sort(key=lambda one: (metric in one.non_finite, one.state in _CANNOT_WIN))
    return shown


def summarise(sweeps: list[Sweep], viewer: User) -> list[schemas.Sweep]:
    """Serialize sweeps without their leaderboards, in a fixed number of queries."""
    states: dict[int, dict[int, str]] = defaultdict(dict)
    for sweep_id, pk, state in Job.objects.filter(sweep__in=sweeps).values_list("sweep", "pk", "state"):
        states[sweep_id][pk] = state
    open_ids = {sweep.pk for sweep in sweeps if sweep.is_open_to(viewer)}
    etas: dict[int | None, list[schemas.Eta]] = defaultdict(list)
    for job in Job.objects.filter(sweep__in=sweeps, state__in=ACTIVE).only("sweep", "state", "forecast"):
        etas[job.sweep_id].append(forecasts.eta_of(job, time.time(), job.sweep_id in open_ids))
    return [
        schemas.Sweep(
            id=sweep.pk,
            name=sweep.name if sweep.spec.get("name") or sweep.pk in open_ids else f"sweep of {sweep.owner}",
            owner=sweep.owner.username,
            submitted_at=sweep.submitted_at,
            job_ids=sorted(states[sweep.pk]),
            counts=Counter(states[sweep.pk].values()),
            eta=_eta(etas[sweep.pk]),
            max_parallel=sweep.max_parallel,
            early_stopping=bool(sweep.spec.get("early_stopping")),
            sorted_by=None,
            leaderboard=[],
        )
        for sweep in sweeps
    ]


def _standings(sweep: Sweep) -> list[schemas.Standing]:
    """Build the leaderboard from plain values, as a thousand models would be several times slower."""
    attempts = Attempt.objects.filter(job__sweep=sweep).order_by("number")
    latest = {
        job: rest
        for job, *rest in attempts.values_list("job", "progress", "metrics__latest", "metrics__non_finite")
    }
    jobs = sweep.jobs.order_by("pk").values_list("pk", "kind", "name", "state", "reason", "params")
    board = {}
    for pk, _, name, state, reason, params in jobs:
        progress, metrics, non_finite = latest.get(pk, ({}, {}, []))
        board[pk] = schemas.Standing(
            job_id=pk,
            name=name,
            state=state,
            reason=reason or None,
            params=params,
            progress=job_serializer.show_progress(state, progress),
            metrics=metrics or {},
            non_finite=non_finite or [],
            **job_serializer.KIND_DEFAULTS,
        )
    for kind in {kind for _, kind, *_ in jobs}:
        kind_named(kind).amend_standings(sweep, board)
    return list(board.values())


def _eta(etas: list[schemas.Eta]) -> schemas.Eta:
    """Combine jobs' ETAs into the first start and the last finish."""

    def first(values: Iterable[float | None]) -> float | None:
        return min((value for value in values if value is not None), default=None)

    def last(values: list[float | None]) -> float | None:
        known = [value for value in values if value is not None]
        return max(known) if known and len(known) == len(values) else None

    return schemas.Eta(
        start_p50_s=first(eta.start_p50_s for eta in etas),
        start_p90_s=first(eta.start_p90_s for eta in etas),
        finish_p50_s=last([eta.finish_p50_s for eta in etas]),
        finish_p90_s=last([eta.finish_p90_s for eta in etas]),
        basis=max(etas, key=lambda eta: eta.finish_p50_s or math.inf).basis if etas else None,
    )


def peer_losses_on(node: Node) -> dict[UUID, _PeerLosses]:
    """Return its sweep's losses, by rung and job, for each launch on the node that may stop early."""
    early_stopping = node.launches.holding().filter(attempts__job__sweep__spec__early_stopping=True)
    sweep_of = dict(early_stopping.values_list("pk", "attempts__job__sweep"))
    losses: dict[int, _PeerLosses] = defaultdict(lambda: defaultdict(dict))
    attempts = Attempt.objects.filter(job__sweep__in=set(sweep_of.values()))
    for sweep_id, job_id, metrics in attempts.values_list("job__sweep", "job", "metrics"):
        for rung, loss in metrics.get("rungs", {}).items():
            losses[sweep_id][rung][str(job_id)] = loss
    return {launch: losses[sweep_id] for launch, sweep_id in sweep_of.items()}
