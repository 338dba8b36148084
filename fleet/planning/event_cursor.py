"""Following the jobs' events, to learn which rows are worth reading again."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.db import connection
from django.db.models import Max

from fleet.jobs.models import Event

# Further behind than this, it is quicker to start afresh.
MOST_EVENTS = 20_000
_SINCE = f"SELECT id, job_id, kind FROM {Event._meta.db_table} WHERE id > %s ORDER BY id LIMIT {MOST_EVENTS}"


class EventCursor:
    """A position in the events. They are written under the lock, so ids rise in the order of commits."""

    def __init__(self) -> None:
        self.position: int | None = None

    @contextmanager
    def new_events(self) -> Iterator[list[tuple[int, str]] | None]:
        """Yield each new event's job and kind, or None to read everything. A failure repeats them."""
        events = None
        if self.position is not None:
            with connection.cursor() as cursor:
                cursor.execute(_SINCE, [self.position])
                events = cursor.fetchall()
        if events is None or len(events) == MOST_EVENTS:
            seen = Event.objects.aggregate(last=Max("pk"))["last"] or 0
            yield None
        else:
            seen = events[-1][0] if events else self.position
            yield [(job_id, kind) for _, job_id, kind in events]
        self.position = seen
