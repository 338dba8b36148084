"""Putting groups of adapter jobs on base launches: new ones where the plan says, or ones that run already."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from django.db.models import Q

import scheduler
from fleet import lifecycle
from fleet.cluster import lending, reservations
from fleet.cluster.node_state import NodeView
from fleet.jobs.models import Job, Launch
from fleet.lifecycle import retry_policy
from fleet.planning.shared_base import grouping
from fleet.planning.shared_base.grouping import Group
from gpufleet import schemas, trainer_versions
from gpufleet.states import JobState, NodeState
from gpufleet.units import show_size

_Placement = dict[str, Any]


@dataclass(frozen=True)
class Attacher:
    """Attaches a group's jobs to base launches. Use it under the lock."""

    views: dict[str, NodeView]
    others_wait: bool
    """Room and time beyond the plan's are taken only when no other job is waiting for them."""
    quote: Callable[[int], scheduler.Estimate | None]
    snapshot: scheduler.Snapshot

    def start(self, group: Group, allocation: scheduler.Allocation, placement: _Placement) -> bool:
        """Start a group where the plan says, on a base that is there or a new one. False if out of date."""
        view, indices = self.views[allocation.node], {use.index for use in allocation.cards}
        version = trainer_versions.reported_in(view.node.facts)
        if self.join(group, lambda there, held: there is view and held == indices):
            return True
        if not (self._is_promised(view) or self._limits_of(next(iter(group.members)))):
            allocation = self._with_room_to_fuse(view, allocation, group.fusing_mb)
        if len(group.members) > 1:
            together = f" {len(group.members)} adapters share one copy of the base model"
            size_mb = next((use.reserved_mb for use in allocation.cards), allocation.ram_mb)
            together += f", in {show_size(size_mb)}." if size_mb else "."
            placement = {**placement, "summary": placement["summary"] + together}
        first, *others = (
            lifecycle.Placed(job_id, placement, grouping.stretched(self.quote(job_id), len(group.members)))
            for job_id in group.members
        )
        caps_ram = not group.first.automatic or bool(allocation.cards)
        key = group.first.base_key(version)
        if not (base_launch := lifecycle.start_base_launch(first, view, allocation, key, caps_ram)):
            return False
        for placed in others:
            if self._within_limits(placed.job_id):
                lifecycle.attach(placed, view, base_launch)
        return True

    def join(self, group: Group, where: Callable[[NodeView, set[int]], bool] = lambda *_: True) -> bool:
        """Attach as many jobs as fit to running base launches. Return whether the first was attached."""
        waiting = dict(group.members)
        for view, base_launch in self._base_launches(group.first.base_keys):
            held = {
                card.gpu.index: r
                for card in view.cards
                for r in card.reservations
                if r.launch_id == base_launch.pk
            }
            members = list(base_launch.attached_launches.holding())
            if not (members and where(view, set(held))):
                continue
            sharers = [member for launch in members if (member := launch.job.handler.sharing(launch.job))]
            room_mb = next((reservation.vram_mb for reservation in held.values()), base_launch.ram_mb)
            summary = f"Joined job {base_launch.job.pk} on {view.node}, which has the same base model loaded."
            placement = schemas.Placement(summary=summary, nodes=[view.node.name]).model_dump()
            for job_id, member in list(waiting.items())[: grouping.MAX_MEMBERS - len(sharers)]:
                has_room = not room_mb or grouping.fits_beside(member, sharers, room_mb)
                fits = (
                    has_room
                    and base_launch.base_key in member.base_keys
                    and self._within_limits(job_id, joins=True)
                )
                quote = grouping.stretched(self.quote(job_id), len(sharers) + 1)
                placed = lifecycle.Placed(job_id, placement, quote)
                if not (
                    fits and _may_join(job_id, base_launch) and lifecycle.attach(placed, view, base_launch)
                ):
                    break
                sharers.append(waiting.pop(job_id))
        return next(iter(group.members)) not in waiting

    def _base_launches(self, keys: list[str]) -> Iterator[tuple[NodeView, Launch]]:
        for view in self.views.values():
            if view.state == NodeState.ONLINE and not (self.others_wait or self._is_promised(view)):
                yield from ((view, launch) for launch in list(view.launches) if launch.base_key in keys)

    def _is_promised(self, view: NodeView) -> bool:
        """Tell whether a node has hours or a booking. Only the scheduler may then add to its work."""
        booked = (part.node for booking in self.snapshot.bookings for part in booking.allocations)
        return lending.is_borrowed(view.node) or view.node.name in booked

    def _limits_of(self, job_id: int) -> list[tuple[scheduler.Quota, Q]]:
        """List the quotas that a job counts against, each with a filter for the jobs that do."""
        if not (self.snapshot.quotas or self.snapshot.user_quotas):
            return []
        snapshot, job = self.snapshot, Job.objects.select_related("owner", "project").get(pk=job_id)
        holder = snapshot.draws_on.get(job.project.name, job.project.name)
        sharing = [name for name, of in snapshot.draws_on.items() if of == holder]
        found = (
            (snapshot.user_quotas.get(job.owner.username), Q(owner=job.owner)),
            (snapshot.quotas.get(holder), Q(project__name__in=sharing)),
        )
        return [(quota, whose) for quota, whose in found if quota]

    def _within_limits(self, job_id: int, joins: bool = False) -> bool:
        """Check the limits on jobs, as the scheduler counted a group as one.

        Under a limit that a booking needs too, none `joins` a running base, which it might keep for longer.
        """
        booked = Job.objects.filter(pk__in=[booking.job.id for booking in self.snapshot.bookings])
        for quota, whose in self._limits_of(job_id):
            bookings = booked.filter(whose).count()
            running = Job.objects.filter(whose, state=JobState.RUNNING)
            if (joins and bookings) or (quota.jobs is not None and running.count() + bookings >= quota.jobs):
                return False
        return True

    def _with_room_to_fuse(
        self, view: NodeView, allocation: scheduler.Allocation, more_mb: int
    ) -> scheduler.Allocation:
        if self.others_wait or not more_mb:
            return allocation
        if not allocation.cards:
            reserved_mb = allocation.ram_mb + sum(launch.ram_mb for launch in view.launches)
            free_mb = ((view.reading and view.reading.ram_available_mb) or 0) - reserved_mb
            return replace(allocation, ram_mb=allocation.ram_mb + max(0, min(more_mb, free_mb // 2)))
        [use] = allocation.cards
        card = reservations.cards_of(view).get(use.index)
        if use.whole or card is None or card.gpu.unified:
            return allocation
        grown_mb = max(use.reserved_mb, min(use.reserved_mb + more_mb, card.free_mb or 0))
        return replace(allocation, cards=(replace(use, reserved_mb=grown_mb),))


def _may_join(job_id: int, base_launch: Launch) -> bool:
    """Tell whether a job may attach: not where it failed or was handed back."""
    avoided = base_launch.node.name in retry_policy.avoided(Job.objects.get(pk=job_id).avoid, time.time())
    failed_there = base_launch.attached_launches.filter(attempts__job=job_id)
    return not (avoided or failed_there.exists())
