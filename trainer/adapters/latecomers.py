"""Tokenises the data of jobs that join a running base on a thread, so that the others train on meanwhile."""

import copy
import queue
import threading
import time
from collections.abc import Callable

from .base import Base
from .job_handles import JobHandle
from .screening import passes_screening

# Tokenising holds the interpreter's lock, which training needs at every operation. So it works this
# long, and then rests three times as long.
_TURN_S = 0.05
_REST = 3


def tokenised_meanwhile(
    arriving: queue.Queue[JobHandle | None], outline: Base, others_train: Callable[[], bool]
) -> queue.Queue[JobHandle | None]:
    """Return a queue that gets each arriving job once its data is ready."""
    ready: queue.Queue[JobHandle | None] = queue.Queue()
    # A tokenizer can't be used by two threads at once, and the engine may have this one.
    own = copy.copy(outline)
    own.tokenizer = copy.deepcopy(outline.tokenizer)
    began_s = 0.0

    def rest() -> None:
        nonlocal began_s
        if (worked_s := time.thread_time() - began_s) > _TURN_S and others_train():
            time.sleep(_REST * min(worked_s, 20 * _TURN_S))
            began_s = time.thread_time()

    def work() -> None:
        while handle := arriving.get():
            # PEFT's check of the layers changes torch for all threads while it runs, so the engine does that.
            if passes_screening(handle, own, rest, check_layers=False):
                ready.put(handle)
        ready.put(None)

    threading.Thread(target=work, name="latecomers", daemon=True).start()
    return ready
