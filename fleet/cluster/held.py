"""What each person's and each project's jobs hold now, to show against their limits."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from django.db.models import Q

from fleet.accounts.models import User
from fleet.jobs.models import Launch
from gpufleet.schemas.lab import Held


@dataclass
class Holdings:
    by_user: dict[int, Held] = field(default_factory=lambda: defaultdict(Held))
    by_project: dict[str, Held] = field(default_factory=lambda: defaultdict(Held))


def load(only: User | None = None) -> Holdings:
    """Add up the launches whose processes are not gone. A base launch counts for its first job's owner."""
    own = ("pk", "base_launch", "cpus", "ram_mb", "attempts", "attempts__cards")
    whose = ("attempts__job__owner", "attempts__job__project__name")
    launches = Launch.objects.holding().filter(
        Q(attempts__job__owner=only) | ~Q(base_key="") if only else Q()
    )
    rows: list[Any] = list(launches.order_by("placed_at").values_list(*own, *whose))
    bases = {pk: Held(cpus=cpus, ram_mb=ram_mb) for pk, _, cpus, ram_mb, attempt, *_ in rows if not attempt}
    found, counted = Holdings(), set()
    for _, base, cpus, ram_mb, attempt, cards, owner, project in rows:
        if not attempt:
            continue
        held = Held(cpus=cpus, ram_mb=ram_mb) + bases.pop(base, Held())
        if attempt not in counted:  # A gang has several launches.
            held += Held(gpus=cards, jobs=1)
            counted.add(attempt)
        found.by_user[owner] += held
        found.by_project[project] += held
    return found
