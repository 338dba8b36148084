import os
import time

import psutil


def until(condition, what="the condition", timeout_s=90):
    """The condition's first true value. `what` may be a function, to describe the state on a timeout."""
    longest_pause_s = 0.5 if "PYTEST_CURRENT_TEST" in os.environ else 0  # Benchmarks time their waits.
    began_s = asked_s = time.monotonic()
    while not (value := condition()):
        now_s = time.monotonic()
        assert now_s < began_s + timeout_s, f"timed out waiting for {what() if callable(what) else what}"
        # Asking a server costs CPU that the awaited work needs, so a long wait asks less often.
        time.sleep(max(0.05, min(longest_pause_s, (now_s - began_s) / 8, 30 * (now_s - asked_s))))
        asked_s = time.monotonic()
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
