"""Times as a person types them, and as they stand in the server's sentences."""

import re
from datetime import datetime, time, timedelta

from gpufleet.errors import UserError
from gpufleet.units import parse_duration

IN_TEXT = re.compile(r"\b2\d{3}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[+-]\d\d:\d\d)")
_FORMS = "write 18:00, tomorrow 09:00, +2h, 2030-01-31 18:00, or with a zone 2030-01-31T18:00+01:00"


def read_moment(text: str, now: datetime | None = None) -> datetime:
    """Return the time that is meant, with its zone. A bare time of day is the next such time."""
    now, said = now or datetime.now().replace(microsecond=0), " ".join(text.lower().split())
    try:
        if found := re.fullmatch(r"now|(?:(?:now ?)?\+ ?|in )(.+)", said):
            return (now.astimezone() + timedelta(seconds=parse_duration(found[1] or "0s"))).astimezone()
        if found := re.fullmatch(r"(?:(today|tomorrow) )?(\d{1,2}):(\d\d)", said):
            moment = datetime.combine(now.date(), time(int(found[2]), int(found[3])))
            moment += timedelta(days=found[1] == "tomorrow" if found[1] else moment < now)
        else:
            moment = datetime.fromisoformat(said.upper())
        if not moment.tzinfo and moment.timestamp() != moment.replace(fold=1).timestamp():
            raise UserError(
                f"The clocks change at {moment:%Y-%m-%d %H:%M}, so add the zone's offset, such as +01:00."
            )
        return moment if moment.tzinfo else moment.astimezone()
    except (ValueError, OverflowError):
        raise UserError(f"{text!r:.60} is not a time; {_FORMS}.") from None
