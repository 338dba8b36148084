"""The only code that changes the state of a job, an attempt or a launch.

Every function takes the lock, moves state by conditional UPDATE and records an event, so a repeated or
late call changes nothing.
"""

from fleet.lifecycle.attempts import Placed, add_node, attach, start, start_base_launch
from fleet.lifecycle.jobs import (
    choose_resources_again,
    enqueue,
    record,
    refuse,
    requeue_after_node_fault,
    resize,
)
from fleet.lifecycle.launches import (
    abandon,
    cancel,
    claim,
    drain,
    end_on_retired_node,
    ended,
    exited,
    fail_results,
    preempt,
    started,
    stop,
    unassign,
)
from fleet.lifecycle.user_actions import extend, pause_queue, release, retry, set_paused, set_priority

__all__ = [
    "Placed",
    "abandon",
    "add_node",
    "attach",
    "cancel",
    "choose_resources_again",
    "claim",
    "drain",
    "end_on_retired_node",
    "ended",
    "enqueue",
    "exited",
    "extend",
    "fail_results",
    "pause_queue",
    "preempt",
    "record",
    "refuse",
    "release",
    "requeue_after_node_fault",
    "resize",
    "retry",
    "set_paused",
    "set_priority",
    "start",
    "start_base_launch",
    "started",
    "stop",
    "unassign",
]
