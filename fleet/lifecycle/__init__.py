"""The only code that changes the state of a job, an attempt or a launch.

Every function takes the lock, moves state by conditional UPDATE and records an event, so a repeated or
late call changes nothing.
"""

from fleet.lifecycle.attempts import Placed, board, reinforce, start, start_base_launch
from fleet.lifecycle.jobs import enqueue, record, refuse, reoutline, resize, revive
from fleet.lifecycle.launches import (
    abandon,
    cancel,
    claim,
    drain,
    ended,
    exited,
    fail_results,
    preempt,
    started,
    stop,
    take_back,
    write_off,
)
from fleet.lifecycle.user_actions import extend, pause_queue, release, retry, set_paused, set_priority

__all__ = [
    "Placed",
    "abandon",
    "board",
    "cancel",
    "claim",
    "drain",
    "ended",
    "enqueue",
    "exited",
    "extend",
    "fail_results",
    "pause_queue",
    "preempt",
    "record",
    "refuse",
    "reinforce",
    "release",
    "reoutline",
    "resize",
    "retry",
    "revive",
    "set_paused",
    "set_priority",
    "start",
    "start_base_launch",
    "started",
    "stop",
    "take_back",
    "write_off",
]
