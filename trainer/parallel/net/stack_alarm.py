"""Has a thread write out its own stack when a timer runs out. That needs no Python code to run, so no GIL.

`faulthandler.dump_traceback_later` does the like, but reads other threads' stacks while they run, and so
crashes a process that has been paused. `signal.setitimer` would take a signal that users' code needs.
"""

import contextlib
import ctypes
import faulthandler
import signal
import struct
import sys
from collections.abc import Callable, Iterator

_CLOCK_MONOTONIC, _SIGEV_THREAD_ID = 1, 4


@contextlib.contextmanager
def stack_alarm(native_thread_id: int, dump_to: int) -> Iterator[Callable[[float], object]]:
    """Yield a function that sets the seconds until the thread writes its stack to the file `dump_to`."""
    if sys.platform != "linux":
        yield lambda _: None
        return
    library, timer, number = ctypes.CDLL("librt.so.1"), ctypes.c_void_p(), signal.SIGRTMAX - 1
    faulthandler.register(number, file=dump_to, all_threads=False)
    event = struct.pack("Piii", 0, number, _SIGEV_THREAD_ID, native_thread_id).ljust(64, b"\0")
    if library.timer_create(_CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        raise OSError("The kernel refused a timer")

    def set_to(seconds: float) -> None:
        library.timer_settime(timer, 0, struct.pack("4l", 0, 0, int(seconds), int(seconds % 1 * 1e9)), None)

    try:
        yield set_to
    finally:
        library.timer_delete(timer)
