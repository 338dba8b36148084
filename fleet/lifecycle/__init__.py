"""The only code that changes the state of a job, an attempt or a launch.

Every function takes the lock, moves state by conditional UPDATE and records an event, so a repeated or
late call changes nothing.
"""

from fleet.lifecycle.attempts import Placed, add_node, attach, start, start_base_launch
from fleet.lifecycle.jobs import choose_resources_again, enqueue, record, refuse, resize
from fleet.lifecycle.launches import (
    abandon,
    claim,
    ended,
    evict,
    exited,
    fail_results,
    preempt,
    started,
    unassign,
)
from fleet.lifecycle.user_actions import (
    cancel,
    cancel_all,
    extend,
    pause_queue,
    release,
    retry,
    set_paused,
    set_priority,
)

__all__ = ["Placed", "add_node", "attach", "start", "start_base_launch"]
__all__ += ["choose_resources_again", "enqueue", "record", "refuse", "resize"]
__all__ += ["abandon", "claim", "ended", "evict", "exited", "fail_results", "preempt", "started", "unassign"]
__all__ += ["cancel", "cancel_all", "extend", "pause_queue", "release", "retry", "set_paused", "set_priority"]
