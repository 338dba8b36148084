"""JupyterLab, in the job's own folder and environment."""

from fleet.cluster.to_scheduler import JUPYTER
from fleet.services.kind import PortKind
from gpufleet.spec import JobSpec


class Kind(PortKind):
    name_is_public = takes_key_as_login = True

    def default_name(self, spec: JobSpec) -> str:
        return "JupyterLab"

    def required_labels(self, spec: JobSpec) -> list[str]:
        """Ask for a node's JupyterLab, unless the job has an environment that may bring its own."""
        return super().required_labels(spec) + [JUPYTER] * (not (spec.environment or spec.setup))

    def history_key(self, spec: JobSpec) -> tuple[tuple[str, ...], None]:
        return ("notebook:",), None
