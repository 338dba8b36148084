"""What the server does besides answering requests."""

from fleet import news
from fleet.inventory import history
from fleet.jobs import deadlines
from fleet.jobs.planning import forecasts
from fleet.jobs.planning.planner import Planner
from fleet.loops import Loop
from fleet.notifications import outbox
from fleet.web import resumable


def start() -> None:
    for loop in (
        Loop("planner", Planner().run_once, every_s=2, wake=news.replan),
        Loop("forecaster", forecasts.refresh, every_s=4, wake=news.reforecast, rest=4),
        Loop("deadline check", deadlines.Watch().check, every_s=0.5),
        Loop("history writer", history.flush, every_s=history.FINEST_S / 2),
        Loop("history roll-up", history.roll_up, every_s=60),
        Loop("notifier", outbox.run_once, every_s=1),
        Loop("transfer expiry", resumable.expire, every_s=3600),
    ):
        loop.start()
