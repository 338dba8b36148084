"""What the server does besides answering requests."""

from typing import Any

from django.conf import settings

from fleet.cluster import intervals
from fleet.core import disk, leader_election, notify
from fleet.core.periodic import Loop
from fleet.inventory import history
from fleet.jobs.storage import artifacts
from fleet.lifecycle import timeouts
from fleet.maintenance import retention
from fleet.messaging import redis_acl
from fleet.notifications import outbox
from fleet.planning import forecasts, gpu_speeds
from fleet.planning.planner import Planner
from fleet.reports import energy
from fleet.server import thread_pools


async def run_in_every_process() -> None:
    """Write the readings that this process has taken, and tell open pages of its changes, for ever."""
    Loop("history writer", history.flush, every_s=history.FINEST_S / 2).start()
    Loop("energy meter", energy.book, every_s=energy.EVERY_S, rest=lambda: 49, longest_rest_s=25).start()
    Loop("watch on the thread pools", thread_pools.tell_if_stuck, every_s=1).start()
    await notify.broadcast(intervals.last_page_pause_s)


def start_planning() -> None:
    """Start the loops that decide. They run in one process at a time, and stand by in the others."""
    planner = Planner()
    timing: dict[str, Any] = {"every_s": 2, "rest": lambda: planner.rest, "longest_rest_s": 2.5}
    loops = [
        Loop("planner", planner.run_once, wake=notify.replan, **timing),
        Loop("deadline check", timeouts.TimeoutWatch().check, every_s=1),
        Loop("notifier", outbox.run_once, every_s=1),
    ]
    if settings.REDIS_URL:
        loops += [
            Loop("keeper of Redis logins", redis_acl.keep, every_s=2),
            Loop("trimmer of Redis queues", redis_acl.trim_queues, every_s=60),
        ]
    _start(loops, leader_election.PLANNING)
    # Not among those, as the lead is kept in the database, which may need the space first.
    Loop("keeper of the ballast", disk.keep_ballast, every_s=1).start()


def start_forecasting() -> None:
    """Start the loops that take long and can wait. In the planner's process they would slow its commits."""
    timing: dict[str, Any] = {"every_s": 3, "rest": lambda: 9, "least_gap_s": 1, "delay_s": 0.1}
    loops = [
        Loop("forecaster", forecasts.refresh, wake=notify.reforecast, **timing),
        Loop("history roll-up", history.roll_up, every_s=60),
        Loop("learner of speeds", gpu_speeds.learn, every_s=600),
        Loop("deleter of files", artifacts.delete_put_off, every_s=5),
        Loop("retention", retention.apply, every_s=3600),
    ]
    _start(loops, leader_election.FORECASTING)


def start_for_the_fleet() -> None:
    start_planning()
    start_forecasting()


def _start(loops: list[Loop], role: leader_election.Role) -> None:
    lead = leader_election.Leadership(role)
    lead.seek()
    for loop in loops:
        loop.start(lead.is_ours)
