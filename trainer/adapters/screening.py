"""Checking a job's data and settings against its base, which needs none of the base's weights."""

import contextlib
import time

from ..errors import TrainingError, last_words
from . import preview
from .base import Base
from .data import Data
from .job_handles import PRINT_EVERY_S, STOPPED, JobHandle, Stopped


def passes(handle: JobHandle, outline: Base) -> bool:
    """Screen a job before the weights load. One that is refused or stopped has left when this returns."""
    try:
        if not handle.take():
            raise Stopped
        screened_data(handle, outline)
        outline.check(handle.ticket.settings)
    except Stopped:
        handle.leave(STOPPED)
        return False
    except Exception as error:
        handle.say(last_words(error))
        handle.leave(1)
        return False
    handle.put_back()
    return True


def screened_data(handle: JobHandle, base: Base) -> Data:
    """Return the job's data, tokenised, and write its preview. Raises `TrainingError` or `Stopped`."""
    said_s = time.monotonic()

    def on_progress(rows: int) -> None:
        nonlocal said_s
        if handle.stop.is_set():
            raise Stopped
        if time.monotonic() > said_s + PRINT_EVERY_S:
            said_s = time.monotonic()
            handle.say(f"Tokenising: {rows:,} rows so far")

    try:
        data = Data.of(handle.ticket, base, on_progress)
    except TrainingError as refusal:
        with contextlib.suppress(TrainingError):  # With no file or no template, there is nothing to show.
            preview.save_for_the_page(handle.ticket, base, refusal)
        raise
    preview.save_for_the_page(handle.ticket, base, data)
    return data
