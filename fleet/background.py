"""What the server does besides answering requests."""

import gc
import sys

from django.conf import settings

from fleet import news
from fleet.data import retention
from fleet.inventory import history
from fleet.jobs import deadlines, logins
from fleet.jobs.planning import forecasts
from fleet.jobs.planning.planner import Planner
from fleet.leadership import Leadership
from fleet.loops import Loop
from fleet.notifications import outbox


def start_for_requests() -> None:
    """In each process that answers them."""
    Loop("history writer", history.flush, every_s=history.FINEST_S / 2).start()


def start_for_the_fleet() -> None:
    """These run in one process at a time, and stand by in the others."""
    loops = [
        Loop("planner", Planner().run_once, every_s=2, wake=news.replan, rest=3),
        Loop(
            "forecaster",
            forecasts.refresh,
            every_s=3,
            wake=news.reforecast,
            rest=9,
            least_gap_s=1,
            delay_s=0.1,
        ),
        Loop("deadline check", deadlines.Watch().check, every_s=0.5),
        Loop("history roll-up", history.roll_up, every_s=60),
        Loop("notifier", outbox.run_once, every_s=1),
        Loop("retention", retention.apply, every_s=3600),
    ]
    if settings.REDIS_URL:
        loops += [
            Loop("keeper of Redis logins", logins.keep, every_s=2),
            Loop("trimmer of Redis queues", logins.trim_queues, every_s=60),
        ]
    leadership = Leadership()
    leadership.seek()
    for loop in loops:
        loop.start(leadership.is_ours)


def tune_interpreter() -> None:
    # A full collection would otherwise walk all of Django now and then, and stall every request meanwhile.
    gc.freeze()
    gc.set_threshold(20_000)
    # A request gives up the GIL at each query, and waits this long if another thread is at work.
    sys.setswitchinterval(0.0005)
