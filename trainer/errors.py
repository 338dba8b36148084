"""The trainer's own error, and how any error ends a job's log."""

import traceback

from gpufleet.errors import UserError


class TrainingError(Exception):
    """A failure with its cause and remedy. The log's last line shows it, and so does the job's status."""


def format_error(error: Exception) -> str:
    """Format an error for the end of a job's log, where the worker looks for its cause."""
    if isinstance(error, TrainingError | UserError):
        return f"TrainingError: {'; '.join(str(error).splitlines())}"
    return "".join(traceback.format_exception(error)).rstrip()
