"""What needs an admin's attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from django.utils import timezone

from fleet.accounts.models import User
from fleet.cluster import unplaceable
from fleet.cluster.node_state import CardView, NodeView, once_per_view
from fleet.core import disk, symptoms
from fleet.inventory import upgrades
from fleet.jobs.models import Job
from gpufleet.states import JobState, NodeState
from gpufleet.units import MIB, show_duration, show_size

# Less than this is what a desktop takes.
FOREIGN_FROM_MB = 1024
LOW_DISK_MB = 2048


@dataclass(frozen=True)
class Concern:
    node: str
    """Empty unless it is about a node."""
    serious: bool
    what: str
    remedy: str
    about: str = ""
    """What it is about, if neither a node nor the server."""
    url: str = ""

    @property
    def subject(self) -> str:
        return self.about or self.node or "The server"


def for_person(user: User, fleet: list[NodeView]) -> list[Concern]:
    """List all that needs attention. Only an admin hears of jobs that can run nowhere."""
    stuck = unplaceable.find(fleet) if user.is_superuser else []
    of_jobs = [Concern("", *one) for one in stuck]
    return sorted(of_server() + of_jobs + concerns(fleet), key=lambda concern: not concern.serious)


def concerns(fleet: list[NodeView]) -> list[Concern]:
    """List the nodes' alerts, the serious ones first."""
    # An offline node's view stays the same, while the length of its silence does not.
    found = [one for view in fleet for one in (_kept(view) if view.node.online else _concerns(view))]
    return sorted(found, key=lambda concern: not concern.serious)


def of_server() -> list[Concern]:
    stuck = "has had requests waiting for over 10 s for a thread."
    remedy = "Check its load, its disk and its database."
    return of_storage() + [Concern("", True, stuck, remedy)] * symptoms.is_present("threads-stuck")


def of_storage() -> list[Concern]:
    """List what is wrong with the room for files and rows on the server."""
    found, room_mb = [], disk.room_bytes() // MIB
    remedy = "Free some space: gpufleet delete-files JOB deletes a job's."
    waiting = Job.objects.filter(state=JobState.RUNNING).exclude(detail="").order_by("pk")
    if ids := ", ".join(map(str, waiting.values_list("pk", flat=True)[:10])):
        found.append(
            Concern("", True, f"has no room for the files of these jobs, which wait: {ids}.", remedy)
        )
    if room_mb <= 0:
        found.append(Concern("", True, "has a full disk, so it takes no more files.", remedy))
    elif room_mb < LOW_DISK_MB:
        found.append(Concern("", False, f"has room for only {show_size(room_mb)} more of files.", remedy))
    if symptoms.is_present("database-full"):
        found.append(
            Concern("", True, "can't write to PostgreSQL, whose disk is full.", "Free some space there.")
        )
    return found


def _concerns(view: NodeView) -> list[Concern]:
    return [Concern(view.node.name, *concern) for concern in _of_node(view)]


_kept = once_per_view(_concerns)


def _of_node(view: NodeView) -> Iterator[tuple[bool, str, str]]:
    """Yield for each alert whether it is serious, what is wrong, and the remedy."""
    node = view.node
    if node.upgrade_state == upgrades.FAILED:
        remedy = f"Mend that, then try again: gpufleet nodes upgrade {node} --reinstall"
        yield False, f"The upgrade of its worker failed. {node.upgrade_detail}", remedy
    if view.state == NodeState.OFFLINE:
        if node.last_seen_at:
            silent = show_duration((timezone.now() - node.last_seen_at).total_seconds())
            jobs = f" It keeps its {view.jobs} job{'s' * (view.jobs != 1)}." if view.launches else ""
            yield True, f"Offline for {silent}: {view.reason}.{jobs}", "Check the host and its worker."
        return
    if view.state == NodeState.UNHEALTHY:
        then = ", then uncordon it" if node.quarantine_reason else ""
        yield True, view.reason, f"Run gpufleet doctor on it{then}."
    free_mb = view.reading.disk_free_mb if view.reading else None
    if free_mb is not None and free_mb < LOW_DISK_MB:
        how = "full" if view.disk_is_full else "nearly full"
        yield view.disk_is_full, f"Its disk is {how}: {show_size(free_mb)} free.", "Free some space."
    for card in view.cards:
        yield from _of_card(card)
    yield from _of_training(view)
    if differences := "; ".join(view.differences):
        yield False, f"Not as declared: {differences}.", "Check the host, or correct the inventory."


def _of_training(view: NodeView) -> Iterator[tuple[bool, str, str]]:
    training = view.training
    if training.problem and view.cards:
        yield False, f"It can't train: {training.problem}.", training.remedy
    indices: dict[str, list[str]] = {}
    for card in view.cards:
        if why := training.cards.get(card.gpu.uuid):
            indices.setdefault(why, []).append(str(card.gpu.index))
    for why, some in indices.items():
        yield True, f"Card{'s' * (len(some) > 1)} {', '.join(some)} can't train: {why}.", training.remedy


def _of_card(card: CardView) -> Iterator[tuple[bool, str, str]]:
    name = f"Card {card.gpu.index}"
    if card.problem:
        yield True, f"{name} is {card.problem}.", "It takes no jobs until that clears."
    if card.idle_s:
        job, idle = card.reservations[0].launch.job, f"but has been idle for {show_duration(card.idle_s)}."
        if not job.handler.runs_code:
            yield False, f"{name} is held by {job.owner} (hold {job.pk}) {idle}", "Ask them to release it."
        else:
            remedy = f"Ask {job.owner} whether the job is stuck."
            yield False, f"{name} is allocated to job {job.pk} {idle}", remedy
    if (card.foreign_mb or 0) > FOREIGN_FROM_MB and not card.gpu.unified:
        size, holder = show_size(card.foreign_mb), card.holder or "a process that can't be identified"
        yield False, f"{name}: {size} is held outside gpufleet, by {holder}.", "It is left alone."
