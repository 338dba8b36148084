"""Every rank's part of `policy: auto`. Rank 0 decides between rounds, and all ranks carry that out."""

import math
import time
from collections.abc import Iterator
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

from gpufleet.ddp_spec import DdpSpec
from gpufleet.describe_parallel import auto_decision, auto_figures
from gpufleet.schemas.parallel import AutoChoice

from ..net.coordinator_client import Regroup, View
from ..net.group import Group
from ..net.session import Session
from ..policies.base import Batch, Policy
from ..policies.gradients import BUCKET_VALUES
from ..timing import Report
from .chooser import Choice, Problem
from .survey import survey
from .tuner import Tuner

# A smaller share costs more steps than it saves time, on all but the slowest links.
TOPK_RATIO = 0.1
REHEARSE_EVERY_S = 0.5
# A throttled card is fast for a moment after a rest, so one short step would flatter it.
_REHEARSAL_S = 0.15
# The share of its time that a benched rank spends timing itself. Rank 0's peers may have to wait for it.
_REHEARSING, _LEAD_REHEARSING = 0.2, 0.01


class Pilot:
    def __init__(self, spec: DdpSpec, session: Session) -> None:
        self._spec, self._session, self._coordinator = spec, session, session.coordinator
        self._topk_ratio = TOPK_RATIO if spec.leaves_open("topk_ratio") else spec.topk_ratio
        self._tuner: Tuner | None = None
        self._choice: Choice | None = None
        self._rounds = 0
        self._benched: set[int] = set()
        self._rehearsed_s = self._rehearsal_s = self._window_s = 0.0
        self._said: dict[str, Any] | None = None

    @property
    def account(self) -> dict[str, Any] | None:
        return self._tuner.account if self._tuner else None

    def begin(self, policy: Policy, group: Group) -> None:
        """Survey a new group if need be. Raise Regroup if it can't train as it is, or should not."""
        self._rounds = 0
        if self._coordinator and not self._tuner:
            self._tuner = Tuner(self._problem(policy), self._session.rank_info.per_node)
        tuner = self._tuner
        if tuner and self._coordinator and self._coordinator.collective_fails:
            tuner.problem = replace(tuner.problem, backends=("server",))
        if not group.gather(tuner and tuner.knows(group.members, group.spec.backend))[0]:
            self._survey(policy, group)
        choice = None
        if tuner:
            current = choice = self._current(group)
            if not self._choice:
                choice = self._choice = tuner.open(current.workers, policy.progress.step)
            elif current.backend == "collective" and tuner.is_mixed(group.members):
                # Ranks may hold steps of their own here, which only the same policy can commit.
                choice = replace(current, backend="server")
            choice = None if choice == current else choice
        if group.gather(choice is not None)[0]:
            self._switch(group, choice)

    def at_boundary(self, policy: Policy, group: Group, reports: list[Report], took_s: float) -> None:
        """Act on a round's reports. Raise Regroup if training goes on in another way."""
        choice = self._review(policy, group, reports, took_s) if self._tuner else None
        wants_survey = self._tuner and len(group.members) > 1 and self._tuner.wants_survey()
        # This is also a barrier: once it is passed, every rank has applied the round.
        order = group.gather("switch" if choice else "survey" if wants_survey else None)[0]
        if order == "survey":
            self._survey(policy, group)
        elif order == "switch":
            policy.flush()
            group.gather(None)
            self._switch(group, choice)

    def sit_out(self, policy: Policy, view: View) -> Iterator[Batch]:
        """Time this rank now and then while it is benched, so that it is recalled if it speeds up."""
        while policy.has_joined and not view.over.done():
            began_s = time.monotonic()
            while time.monotonic() < began_s + _REHEARSAL_S and not view.over.done():
                yield from policy.rehearse(updates=True)
            view.activity.rest()
            self._session.client.tell("timed", speed=policy.speedometer.take())
            wait([view.over], max(REHEARSE_EVERY_S, (time.monotonic() - began_s) / _REHEARSING))

    def time_idle_lead(self, policy: Policy) -> Iterator[Batch]:
        """Time rank 0 now and then while it is benched. It stays in the group, so its state is kept."""
        tuner, coordinator, began_s = self._tuner, self._coordinator, time.monotonic()
        if not (tuner and coordinator and self._rounds and policy.group.view.lead_idles):
            return
        # Its peers don't need it until their window ends.
        delay_s = self._rehearsal_s - self._window_s
        is_due = began_s > self._rehearsed_s + max(REHEARSE_EVERY_S, delay_s / _LEAD_REHEARSING)
        if is_due and 0 in self._benched and 0 in coordinator.able_ranks():
            yield from policy.rehearse(updates=False)
            if speed := policy.speedometer.take():
                tuner.timed_without_update(0, speed[0])
            self._rehearsed_s, self._rehearsal_s = began_s, time.monotonic() - began_s

    def _review(self, policy: Policy, group: Group, reports: list[Report], took_s: float) -> Choice | None:
        tuner, coordinator, progress = self._tuner, self._coordinator, policy.progress
        assert tuner and coordinator
        current = self._current(group)
        for report in reports:
            tuner.timed(report.rank, report.speed)
        for rank, speed in coordinator.take_timings():
            tuner.timed(rank, speed, is_rehearsal=True)
        self._rounds += 1
        self._window_s = max(report.compute_s for report in reports) if current.policy != "sync" else 0
        # A group's first round also connects it.
        if self._rounds > 1:
            tuner.observed(current, reports, took_s)
        able = [rank for rank in coordinator.able_ranks() if rank in current.workers or rank in self._benched]
        if not set(current.workers) <= set(able):
            return None
        samples_left = (progress.total_steps - progress.step) * progress.global_batch
        choice = tuner.review(current, able, progress.step, samples_left)
        if choice != current:
            self._benched = set(able) - set(choice.workers)
        else:
            for node in tuner.spare_nodes():
                coordinator.release(node)
        if tuner.account and tuner.account["options"] and tuner.account is not self._said:
            self._said = tuner.account
            account = AutoChoice(**tuner.account)
            print(auto_decision(account), auto_figures(account), flush=True)
        return None if choice == current else choice

    def _current(self, group: Group) -> Choice:
        spec = group.spec
        workers = tuple(group.view.workers)
        if spec.policy in ("sync", "auto"):
            return Choice("sync", spec.backend, spec.compression, workers)
        return Choice(spec.policy, spec.backend, spec.compression, workers, spec.max_anchor)

    def _switch(self, group: Group, choice: Choice | None) -> None:
        """End the group. Rank 0, which alone has the `choice`, has the coordinator form the next."""
        if choice and self._coordinator:
            settings = {
                name: getattr(choice, name) for name in ("policy", "backend", "compression", "anchor")
            }
            settings |= {"topk_ratio": self._topk_ratio, "max_anchor": choice.anchor}
            self._coordinator.adopt(settings, self._benched)
        group.client.activity.rest()
        group.view.over.result()
        raise Regroup

    def _survey(self, policy: Policy, group: Group) -> None:
        found = survey(group, policy.replica.length, self._topk_ratio)
        if self._tuner:
            self._tuner.surveyed(found)

    def _problem(self, policy: Policy) -> Problem:
        spec, progress, values = self._spec, policy.progress, policy.replica.length
        problem = Problem(
            values,
            spec.batch_size,
            progress.global_batch,
            progress.samples,
            buckets=math.ceil(values / BUCKET_VALUES),
            topk_ratio=self._topk_ratio,
            anchor=None if spec.leaves_open("anchor") else min(spec.anchor, spec.max_anchor),
            max_anchor=spec.max_anchor,
        )
        if not spec.leaves_open("backend"):
            problem = replace(problem, backends=(spec.backend,))
        if not spec.leaves_open("compression"):
            problem = replace(problem, compressions=(spec.compression,))
        return problem
