"""The trainer's own error, and how any error ends a job's log."""

import traceback

from gpufleet.errors import UserError


class TrainingError(Exception):
    """Names a cause and a remedy. It is the last line of the log, and so the job's stated cause."""


def last_words(error: Exception) -> str:
    """Word an error for the end of a job's log, where the worker looks for its cause."""
    if isinstance(error, TrainingError | UserError):
        return f"TrainingError: {'; '.join(str(error).splitlines())}"
    return "".join(traceback.format_exception(error)).rstrip()
