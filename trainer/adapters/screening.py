"""Checking a job's data and settings against its base, which needs none of the base's weights."""

import contextlib
import time

from ..errors import TrainingError, last_words
from . import preview
from .base import Base
from .data import Data
from .seats import PRINT_EVERY_S, STOPPED, Seat, Stopped


def passes(seat: Seat, outline: Base) -> bool:
    """Screen a job before the weights load. One that is refused or stopped has left when this returns."""
    try:
        if not seat.take():
            raise Stopped
        screened_data(seat, outline)
        outline.check(seat.ticket.settings)
    except Stopped:
        seat.leave(STOPPED)
        return False
    except Exception as error:
        seat.say(last_words(error))
        seat.leave(1)
        return False
    seat.put_back()
    return True


def screened_data(seat: Seat, base: Base) -> Data:
    """Return the job's data, tokenised, and write its preview. Raises `TrainingError` or `Stopped`."""
    said_s = time.monotonic()

    def on_progress(rows: int) -> None:
        nonlocal said_s
        if seat.stop.is_set():
            raise Stopped
        if time.monotonic() > said_s + PRINT_EVERY_S:
            said_s = time.monotonic()
            seat.say(f"Tokenising: {rows:,} rows so far")

    try:
        data = Data.of(seat.ticket, base, on_progress)
    except TrainingError as refusal:
        with contextlib.suppress(TrainingError):  # With no file or no template, there is nothing to show.
            preview.save_for_the_page(seat.ticket, base, refusal)
        raise
    preview.save_for_the_page(seat.ticket, base, data)
    return data
