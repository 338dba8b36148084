"""A command, which the worker runs as it is given."""

from fleet.jobs.kind import JobKind


class Kind(JobKind):
    pass
