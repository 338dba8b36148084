"""What the server does besides answering requests."""

import ctypes
import gc
import sys
from typing import Any

from django.conf import settings

from fleet.core import leader_election, locking, notify
from fleet.core.periodic import Loop
from fleet.inventory import history
from fleet.lifecycle import timeouts
from fleet.maintenance import retention
from fleet.messaging import redis_acl
from fleet.notifications import outbox
from fleet.planning import dry_run, forecasts, gpu_speeds
from fleet.planning.planner import Planner
from fleet.server import backlog

_M_ARENA_MAX = -8


def start_for_requests() -> None:
    """In each process that answers them."""
    Loop("history writer", history.flush, every_s=history.FINEST_S / 2).start()
    Loop("voucher for late reports", backlog.vouch, every_s=backlog.LATE_S).start()


def start_planning() -> None:
    """These run in one process at a time, and stand by in the others."""
    planner = Planner()
    loops = [
        Loop(
            "planner",
            planner.run_once,
            every_s=2,
            wake=notify.replan,
            rest=lambda: planner.rest,
            longest_rest_s=2.5,
        ),
        Loop("deadline check", timeouts.Watch().check, every_s=1),
        Loop("notifier", outbox.run_once, every_s=1),
    ]
    if settings.REDIS_URL:
        loops += [
            Loop("keeper of Redis logins", redis_acl.keep, every_s=2),
            Loop("trimmer of Redis queues", redis_acl.trim_queues, every_s=60),
        ]
    if settings.HAS_PLANNER_PROCESS:
        loops.append(Loop("previewer", dry_run.answer_one, every_s=0))
    _start(loops, leader_election.PLANNING)


def start_forecasting() -> None:
    """And all else that takes long and can wait. Beside the planner, it slows each of its commits."""
    timing: dict[str, Any] = {"every_s": 3, "rest": lambda: 9, "least_gap_s": 1, "delay_s": 0.1}
    loops = [
        Loop("forecaster", forecasts.refresh, wake=notify.reforecast, **timing),
        Loop("history roll-up", history.roll_up, every_s=60),
        Loop("learner of speeds", gpu_speeds.learn, every_s=600),
        Loop("retention", retention.apply, every_s=3600),
    ]
    _start(loops, leader_election.FORECASTING)


def start_for_the_fleet() -> None:
    start_planning()
    start_forecasting()


def _start(loops: list[Loop], duty: leader_election.Duty) -> None:
    lead = leader_election.Leadership(duty)
    lead.seek()
    for loop in loops:
        loop.start(lead.is_ours)


def tune_interpreter() -> None:
    # A full collection would otherwise walk all of Django now and then, and stall every request meanwhile.
    gc.freeze()
    # Each request leaves a cycle that holds its answer. Sweeping often is cheap where no whole fleet is kept.
    gc.set_threshold(5000 if settings.READER_PORT else 150_000, 2, 2)
    # glibc gives each thread a heap of its own, and each keeps the room of the largest answer that it made.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
    sys.setswitchinterval(locking.USUAL_WAIT_S)
