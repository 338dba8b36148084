"""A link test between two nodes, in both directions. `fleet.diagnostics` keeps its results."""

from dataclasses import replace

from fleet.diagnostics import links
from fleet.diagnostics.kind import DiagnosticKind
from fleet.diagnostics.models import LinkTest
from fleet.jobs.kind import Sized, Targets
from fleet.jobs.models import Attempt, Job
from gpufleet.spec import JobSpec
from gpufleet.states import Reason


class Kind(DiagnosticKind):
    usual_s = 10

    def default_name(self, spec: JobSpec) -> str:
        return f"link test of {' and '.join(self.targets(spec).nodes)}"

    def targets(self, spec: JobSpec) -> Targets:
        assert spec.link_test
        return Targets(tuple(spec.link_test.nodes), frozenset())

    def size(self, job: Job, asked: Sized) -> Sized:
        return Sized(replace(asked.request, nodes=2, cpus=self.cpus_on(self.views_of(job.parsed))))

    def on_attempt_end(self, attempt: Attempt) -> str:
        return links.record(attempt)

    def on_success(self, attempt: Attempt) -> tuple[Reason, str]:
        found = map(links.show, reversed(LinkTest.objects.filter(job=attempt.job).order_by("-pk")[:2]))
        return Reason(attempt.reason), " ".join(
            f"{one.source} to {one.target}: {one.figures}." for one in found
        )
