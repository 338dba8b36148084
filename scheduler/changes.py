"""Finding what differs between one snapshot's jobs and the next's."""

from collections.abc import Callable, Sequence
from itertools import filterfalse, islice
from typing import Generic, TypeVar

from .model import JobId

Item = TypeVar("Item")


class ChangeTracker(Generic[Item]):
    """The queued or running jobs of the last snapshot, by job id. Of two with one id, the later counts."""

    def __init__(self, items: Sequence[Item], job_id: Callable[[Item], JobId]) -> None:
        self._job_id = job_id
        self.items = {job_id(item): item for item in items}
        # Holding the objects keeps Python from giving their `id` to new ones.
        self._by_identity = _by_identity(list(self.items.values()))

    def sorted(self) -> list[Item]:
        """Return the items in order of job id."""
        return [self.items[job_id] for job_id in sorted(self.items)]

    def update(self, items: Sequence[Item]) -> tuple[list[JobId], list[Item]]:
        """Take the next snapshot's items; return the ids to remove and the items to add.

        An item that has changed is in both. Only objects that were not in the last snapshot are looked into.
        """
        job_id, before, after = self._job_id, self._by_identity, _by_identity(items)
        fresh = [after[key] for key in filterfalse(before.__contains__, after)]
        gone = len(before) + len(fresh) - len(after)
        left = [before[key] for key in islice(filterfalse(after.__contains__, before), gone)]
        old = {job_id(item): self.items.pop(job_id(item)) for item in left}
        new = {job_id(item): item for item in fresh}
        if any(key in self.items for key in new) or len(self.items) + len(new) < len(items):
            # An id occurs twice, so every item must be looked into to find the later one.
            old, new, self.items = old | self.items, {job_id(item): item for item in items}, {}
            after = _by_identity(list(new.values()))
        self.items |= new
        self._by_identity = after
        same = {key for key, item in new.items() if old.get(key) == item}
        return [key for key in old if key not in same], [new[key] for key in new if key not in same]


def _by_identity(items: Sequence[Item]) -> dict[int, Item]:
    return dict(zip(map(id, items), items, strict=True))
