"""A selftest, which proves training on a node's cards. `fleet.diagnostics` keeps its report."""

from dataclasses import replace

from fleet.diagnostics import selftests
from fleet.diagnostics.kind import DiagnosticKind
from fleet.jobs.kind import Sized, Targets
from fleet.jobs.models import Attempt, Job
from gpufleet.errors import InvalidInput
from gpufleet.spec import JobSpec


class Kind(DiagnosticKind):
    usual_s = 120

    def default_name(self, spec: JobSpec) -> str:
        return f"selftest of {self.targets(spec).nodes[0]}"

    def targets(self, spec: JobSpec) -> Targets:
        assert spec.selftest
        return Targets((spec.selftest.node,), frozenset(spec.selftest.gpus) or None)

    def check(self, job: Job) -> None:
        super().check(job)
        [view], chosen = self.views_of(job.parsed), self.targets(job.parsed).cards
        sound = {card.gpu.index for card in view.cards if not card.problem}
        for index in sorted((chosen or set()) - sound):
            problem = next((card.problem for card in view.cards if card.gpu.index == index), "not there")
            raise InvalidInput(("gpus", f"card {index} of {view.node} is {problem}; choose others"))
        if view.cards and not sound:
            raise InvalidInput(
                ("gpus", f"every card of {view.node} is out: the first is {view.cards[0].problem}")
            )

    def size(self, job: Job, asked: Sized) -> Sized:
        [view], chosen = self.views_of(job.parsed), self.targets(job.parsed).cards
        gpus = len(chosen) if chosen else min(1, len(view.cards))
        request = replace(asked.request, node=view.node.name, gpus=gpus, cpus=self.cpus_on([view]))
        is_simulated = any(card.gpu.simulated for card in view.cards)
        notes = [
            "Its cards are simulated, so it runs on the CPU and measures no card's speed."
        ] * is_simulated
        return Sized(request, notes)

    def on_attempt_end(self, attempt: Attempt) -> str:
        return selftests.record(attempt)
