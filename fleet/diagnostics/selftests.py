"""Keeping a selftest's report, and the speeds that it measured."""

import re
import statistics

from pydantic import BaseModel, ConfigDict, Field

import scheduler
from fleet.diagnostics.kind import report_of
from fleet.diagnostics.models import Selftest
from fleet.inventory import invalidation
from fleet.inventory.models import CardSpeed, Gpu
from fleet.jobs.models import Attempt
from fleet.jobs.storage import log_files
from fleet.serializers import from_row
from gpufleet import logtext, schemas
from gpufleet.schemas.diagnostics import CheckResult
from gpufleet.states import Reason
from gpufleet.wire import Sentence, Short
from scheduler.explain.format import count

# An attempt that ends for one of these reasons shows nothing about its node.
_INTERRUPTED = (Reason.CANCELLED, Reason.PREEMPTED, Reason.DRAINED, Reason.HANDED_BACK, Reason.NODE_LOST)
_WRONG_OPTIONS = 2


class _Check(BaseModel):
    name: Short
    result: CheckResult
    detail: Sentence = ""
    device: Short | None = None


class _Speed(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    device: Short
    uuid: Short | None = None
    dtype: Short
    tflops: float = Field(gt=0)
    tokens_per_s: float | None = None


class _Report(BaseModel):
    device: Sentence
    checks: list[_Check] = Field(min_length=1)
    versions: dict[Short, Short] = {}
    speeds: list[_Speed] = []


def record(attempt: Attempt) -> str:
    """Keep what an ended attempt found. Return why the selftest failed, or "" if it did not."""
    if attempt.reason in _INTERRUPTED:
        return ""
    launch = attempt.launches.get()
    report = report_of(launch, _Report)
    if report is None and attempt.exit_code == _WRONG_OPTIONS:
        return "".join(logtext.last_lines(log_files.tail(launch.pk, "log", logtext.TAIL_BYTES), 1))
    gpus = sorted((one.gpu for one in launch.reservations.all()), key=lambda gpu: gpu.index)
    cards = [_measured(gpu, report.speeds if report else [], len(gpus) == 1) for gpu in gpus]
    problem = _problem(attempt, report, gpus)
    Selftest.objects.create(
        node=launch.node,
        job=attempt.job,
        problem=problem,
        device=report.device if report else "",
        cards=[card.model_dump() for card in cards],
        checks=[one.model_dump() | {"device": one.device or ""} for one in report.checks] if report else [],
        versions=report.versions if report else {},
    )
    launch.node.note(
        f"Its selftest, job {attempt.job_id}, " + (f"failed. {problem}" if problem else "passed.")
    )
    _keep_speeds({gpu: card.speed for gpu, card in zip(gpus, cards, strict=True) if card.speed})
    invalidation.touch(launch.node_id)
    return problem


def _problem(attempt: Attempt, report: _Report | None, gpus: list[Gpu]) -> str:
    if report is None:
        return f"It left no report that can be read. {attempt.detail}".strip()
    if failed := [check for check in report.checks if check.result == "failed"]:
        names = ", ".join(dict.fromkeys(check.name for check in failed))
        return f"Failed: {names}. {failed[0].detail}".strip()
    if not Reason(attempt.reason).is_success:
        return attempt.detail or f"It ended with: {Reason(attempt.reason).label}."
    seen = {number for check in report.checks for number in re.findall(r"cuda:(\d+)", check.device or "")}
    if len(seen) < (given := sum(not gpu.simulated for gpu in gpus)):
        return (
            f"torch found {len(seen)} of its {count(given, 'card')}. `gpufleet doctor` on the host says why."
        )
    return ""


def _measured(gpu: Gpu, speeds: list[_Speed], is_alone: bool) -> schemas.SelftestCard:
    """Find a card's figures by its UUID. torch may give a MIG slice that of its card, or none."""
    card = schemas.SelftestCard(index=gpu.index, type=gpu.type, simulated=gpu.simulated)
    on_cards = [] if gpu.simulated else [one for one in speeds if one.device.startswith("cuda")]
    names = {gpu.uuid.lower()}
    if is_alone and gpu.mig_parent:
        names |= {"", gpu.mig_parent.lower(), gpu.uuid.lower().replace("mig-", "gpu-")}
    if found := next((one for one in on_cards if (one.uuid or "").lower() in names), None):
        card.dtype, card.tflops, card.tokens_per_s = found.dtype, found.tflops, found.tokens_per_s
        card.speed = scheduler.speed_from_tflops(found.tflops)
    return card


def _keep_speeds(speeds: dict[Gpu, float]) -> None:
    """Give each card its speed, and the untested cards of its type the median of the tested ones."""
    if not speeds:
        return
    for gpu, speed in speeds.items():
        Gpu.objects.filter(pk=gpu.pk).update(tested_speed=speed)
    tested = Gpu.objects.filter(removed=False).exclude(tested_speed=None).values_list("type", "tested_speed")
    rows = {scheduler.canonical_type(row.type): row.type for row in CardSpeed.objects.all()}
    for card_type in {scheduler.canonical_type(gpu.type) for gpu in speeds}:
        if alike := [
            speed for name, speed in tested if speed and scheduler.canonical_type(name) == card_type
        ]:
            median = {"tested": round(statistics.median(alike), 3)}
            CardSpeed.objects.update_or_create(type=rows.get(card_type, card_type), defaults=median)
    invalidation.touch_all()


def show(row: Selftest) -> schemas.Selftest:
    return from_row(schemas.Selftest, row, node=row.node.name, passed=not row.problem)
