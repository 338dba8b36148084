"""Checks a job's data and settings against its base, without loading the base's weights."""

import contextlib
import time
from collections.abc import Callable

from ..errors import TrainingError, format_error
from . import preview
from .base import Base
from .data import Data
from .job_handles import PRINT_EVERY_S, STOPPED, JobHandle, Stopped


def passes_screening(
    handle: JobHandle, outline: Base, rest: Callable[[], None] = lambda: None, check_layers: bool = True
) -> bool:
    """Check a job before the weights load. Return False, having ended it, if it is refused or stopped.

    `rest` is called often while its data is tokenised.
    """
    try:
        if not handle.take():
            raise Stopped
        handle.data = screened_data(handle, outline, rest)
        if check_layers:
            outline.check(handle.config.settings)
    except Stopped:
        handle.leave(STOPPED)
        return False
    except Exception as error:
        handle.say(format_error(error))
        handle.leave(1)
        return False
    handle.put_back()
    return True


def screened_data(handle: JobHandle, base: Base, rest: Callable[[], None] = lambda: None) -> Data:
    """Return the job's data, tokenised, and write its preview. Raises `TrainingError` or `Stopped`."""
    said_s = time.monotonic()

    def on_progress(rows: int) -> None:
        nonlocal said_s
        rest()
        if handle.stop.is_set():
            raise Stopped
        if time.monotonic() > said_s + PRINT_EVERY_S:
            said_s = time.monotonic()
            handle.say(f"Tokenising: {rows:,} rows so far")

    try:
        data = Data.of(handle.config, base, on_progress)
    except TrainingError as refusal:
        with contextlib.suppress(TrainingError):  # With no file or no template, there is nothing to show.
            preview.save_page_preview(handle.config, base, refusal)
        raise
    preview.save_page_preview(handle.config, base, data)
    return data
