"""A node's rows, latest readings and reservations, put together for the planner, API and pages."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, TypeVar

from django.utils import timezone

import scheduler
from fleet.inventory import declared_vs_found
from fleet.inventory.models import Gpu, Node
from fleet.jobs.models import Launch, Reservation
from gpufleet import wire
from gpufleet.states import NodeState
from gpufleet.units import show_size

FULL_DISK_MB = 200
T = TypeVar("T")


@dataclass
class CardView:
    gpu: Gpu
    reading: wire.CardReading | None
    speed: float
    reservations: list[Reservation] = field(default_factory=list)

    @property
    def usable_mb(self) -> int | None:
        gpu = self.gpu
        if gpu.usable_share and gpu.vram_total_mb:
            of_driver_mb = self.reading.vram_driver_mb if self.reading else 0
            return max(1, min(int(gpu.vram_total_mb * gpu.usable_share), gpu.vram_total_mb - of_driver_mb))
        return scheduler.default_usable_mb(gpu.vram_total_mb, gpu.unified)

    @property
    def reserved_mb(self) -> int:
        return sum(reservation.vram_mb for reservation in self.reservations)

    @property
    def used_mb(self) -> int | None:
        return self.reading.vram_used_mb if self.reading else None

    @property
    def processes(self) -> list[wire.GpuProcess]:
        return self.reading.processes if self.reading else []

    @property
    def is_taken_whole(self) -> bool:
        return any(reservation.whole for reservation in self.reservations)

    @property
    def attributed(self) -> bool:
        return bool(self.reading and self.reading.attributed)

    def used_by(self, reservation: Reservation) -> int:
        return sum(one.vram_mb or 0 for one in self.processes if one.launch == reservation.launch_id)

    @cached_property
    def foreign_mb(self) -> int | None:
        """Return the memory that others use. Untraced use is taken to fill our reservations first."""
        if self.used_mb is None:
            return None
        ours_mb = sum(process.vram_mb or 0 for process in self.processes if process.launch)
        if not self.attributed:
            ours_mb = self.used_mb if self.is_taken_whole else max(ours_mb, self.reserved_mb)
        for hold in self.holds:  # What its holder starts by hand is what it is there for.
            ours_mb += self.used_mb if hold.whole else hold.vram_mb
        return max(0, self.used_mb - ours_mb)

    @property
    def holds(self) -> list[Reservation]:
        return [one for one in self.reservations if not one.launch.job.handler.runs_code]

    @property
    def idle_s(self) -> float:
        """Return how long the card has been reserved but idle, or 0 if not long enough to mention."""
        since = self.gpu.long_idle_since if self.reservations else None
        return (timezone.now() - since).total_seconds() if since else 0

    @property
    def charged_mb(self) -> int:
        """Sum, over our jobs, the larger of what each reserved and what it uses."""
        return sum(max(reservation.vram_mb, self.used_by(reservation)) for reservation in self.reservations)

    @property
    def free_mb(self) -> int | None:
        """Return the largest share that the card could still give."""
        if self.usable_mb is None or self.is_taken_whole:
            return None if self.usable_mb is None else 0
        if self.gpu.unified:
            unused_mb = (self.gpu.vram_total_mb or 0) - (self.used_mb or 0)
            return max(0, min(self.usable_mb - self.charged_mb, unused_mb))
        return max(0, self.usable_mb - self.charged_mb - (self.foreign_mb or 0))

    @property
    def holder(self) -> str:
        """Name the largest process on the card that is not ours."""
        foreign = [process for process in self.processes if process.pid and not process.launch]
        largest = max(foreign, key=lambda process: process.vram_mb or 0, default=None)
        return f"{largest.command} (pid {largest.pid}, {largest.user})" if largest else ""

    @property
    def problem(self) -> str:
        if self.gpu.missing:
            return "lost: the driver no longer lists it"
        if self.reading and self.reading.problem:
            return f"unhealthy: {self.reading.problem}"
        stuck = (reservation.launch for reservation in self.reservations if reservation.launch.stuck)
        return next((f"quarantined: {launch.stuck}" for launch in stuck), "")

    @property
    def unavailable(self) -> str:
        return self.problem or (self.gpu.cordon_reason and f"cordoned: {self.gpu.cordon_reason}")


@dataclass
class NodeView:
    node: Node
    reading: wire.HostReading | None
    rows: list[Gpu]
    launches: list[Launch]
    """Those that hold resources."""
    datasets: set[str]
    cards: list[CardView] = field(default_factory=list)
    derived: dict[object, Any] = field(default_factory=dict)

    @property
    def cpus(self) -> float | None:
        return self.reading.cpus if self.reading else self.node.declared_cpus

    @property
    def ram_mb(self) -> int | None:
        return self.reading.ram_total_mb if self.reading else self.node.declared_ram_mb

    @property
    def jobs(self) -> int:
        return sum(not launch.base_key for launch in self.launches)

    @property
    def has_slot(self) -> bool:
        return self.node.slots is None or self.jobs < self.node.slots

    @property
    def reserved_cpus(self) -> float:
        return sum(launch.cpus for launch in self.launches)

    @property
    def disk_is_full(self) -> bool:
        free_mb = self.reading.disk_free_mb if self.reading else None
        return free_mb is not None and free_mb < FULL_DISK_MB

    @property
    def open_to(self) -> frozenset[str] | None:
        """Return whose jobs the node takes besides admins', or None for everyone's."""
        if self.node.trust_everyone or self.node.facts.get("isolates_everyone"):
            return None
        return frozenset(self.node.facts.get("isolated_users", ()))

    @cached_property
    def training(self) -> wire.Training:
        return wire.Training.model_validate(self.node.facts.get("training", {}))

    def why_no_training(self, card: CardView) -> str:
        """Say why the trainer's jobs are kept off a card, or return ""."""
        if card.gpu.uuid in self.training.untried:
            return "torch has yet to be tried there"
        return self.training.cards.get(card.gpu.uuid, "")

    @cached_property
    def differences(self) -> list[str]:
        return declared_vs_found.differences(self.node, self.rows)

    @property
    def state(self) -> NodeState:
        return self._status[0]

    @property
    def reason(self) -> str:
        return self._status[1]

    @cached_property
    def _status(self) -> tuple[NodeState, str]:
        node = self.node
        if not node.credential_digest:
            why = "its credential was revoked" if self.reading else "no worker has enrolled"
            return NodeState.OFFLINE, why
        if not node.online or self.reading is None:
            return NodeState.OFFLINE, "its worker is silent"
        if problem := node.quarantine_reason or self.reading.problem:
            return NodeState.UNHEALTHY, problem
        if self.cards and all(card.gpu.missing for card in self.cards):
            why = "The driver lists none of its cards. Check nvidia-smi, or remove them."
            return NodeState.UNHEALTHY, why
        if node.cordon_reason:
            state = NodeState.DRAINING if node.drain_at and self.launches else NodeState.CORDONED
            return state, node.cordon_reason
        if self.disk_is_full:
            return NodeState.CORDONED, f"its disk is full (under {show_size(FULL_DISK_MB)} free)"
        return NodeState.ONLINE, ""


def once_per_view(derive: Callable[[NodeView], T]) -> Callable[[NodeView], T]:
    """Cache `derive` on the view, which lasts until its node changes or reports."""

    @wraps(derive)
    def kept(view: NodeView) -> T:
        if derive not in view.derived:
            view.derived[derive] = derive(view)
        found: T = view.derived[derive]
        return found

    return kept
