"""A shell: a job that is a terminal, and ends when that is closed."""

from fleet.jobs.session_kind import SessionKind
from gpufleet.spec import JobSpec


class Kind(SessionKind):
    opens_terminal = True

    def default_name(self, spec: JobSpec) -> str:
        return super().default_name(spec) if spec.command else "shell"

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], None]:
        return ("shell:",), None
