"""Weekly hours, such as those in which a workstation is lent: `19:00-08:00; Sat-Sun`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, time, timedelta
from functools import cache
from typing import Annotated, Self
from zoneinfo import ZoneInfo, available_timezones

from pydantic import AfterValidator

from gpufleet.fields import Line

_NAMES = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_GROUPS = {"daily": range(7), "weekdays": range(5), "weekend": range(5, 7), "weekends": range(5, 7)}
_DAY, _WEEK = 24 * 60, 7 * 24 * 60
_CLOCK = r"(\d{1,2})(?:[:.](\d\d))? ?(am|pm)?"
_TO = r" ?(?:-|\N{EN DASH}|to ) ?"
_TIMES = re.compile(rf"{_CLOCK}{_TO}{_CLOCK}(?![\w:.-])")
_DAYS = re.compile(rf"([a-z]+)(?:{_TO}([a-z]+))?(?![\w/-]):?")
_EXAMPLE = "write days and times such as 'Mon-Fri 19:00-08:00; Sat-Sun'"


@dataclass(frozen=True)
class Hours:
    """Spans of the week by the wall clock, in minutes from Monday. The last may pass the week's end."""

    spans: tuple[tuple[int, int], ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read rules of days, times or both. A span that passes midnight begins on the day that is named."""
        spans = [
            (day * _DAY + start, day * _DAY + end)
            for rule in text.lower().split(";")
            for days, times in _rules(rule)
            for day in days or range(7)
            for start, end in times or [(0, _DAY)]
        ]
        if not spans:
            raise ValueError(f"names no hours; {_EXAMPLE}")
        return cls(_joined(spans))

    @property
    def always(self) -> bool:
        return self.spans == ((0, _WEEK),)

    def between(
        self, since: datetime, until: datetime, zone: ZoneInfo
    ) -> Iterator[tuple[datetime, datetime]]:
        """Yield the start and end, in UTC, of each span that overlaps a period.

        Where a change of the clocks skips or repeats a span's edge, the span gets the shorter reading.
        """
        today = since.astimezone(zone).date()
        monday = datetime.combine(today - timedelta(days=today.weekday() + 7), time(), zone)
        while monday < until:
            for first, last in self.spans:
                start, end = max(_instants(monday, first)), min(_instants(monday, last))
                if start < end and since < end and start < until:
                    yield start, end
            monday += timedelta(weeks=1)


def _instants(monday: datetime, minute: int) -> list[datetime]:
    wall = monday + timedelta(minutes=minute)
    return [wall.replace(fold=fold).astimezone(UTC) for fold in (0, 1)]


def _rules(text: str) -> Iterator[tuple[list[int], list[tuple[int, int]]]]:
    """Yield each run of days with the times that follow it."""
    days: list[int] = []
    times: list[tuple[int, int]] = []
    rest = " ".join(text.replace(",", " ").split())
    while rest:
        if found := _TIMES.match(rest):
            start, end = _minute(*found.groups()[:3]), _minute(*found.groups()[3:])
            if start in (end, _DAY):
                raise ValueError(f"{found[0]!r} has no length; for a whole day, name the day alone")
            if end < start < 13 * 60 and not (found[3] or found[6] or found[4].startswith("0")):
                raise ValueError(
                    f"{found[0]!r} could end by day or by night; write it as 09:00-17:00 or 09:00-05:00"
                )
            times.append((start, end if end > start else end + _DAY))
        elif found := _DAYS.match(rest):
            if times and not days:
                raise ValueError("has times before days; put the days first, and ';' between two rules")
            if times:
                yield days, times
                days, times = [], []
            days += _days(*found.groups())
        else:
            raise ValueError(f"can't be read from {rest[:30]!r}; {_EXAMPLE}, and give a zone as time_zone")
        rest = rest[found.end() :].lstrip()
    if days or times:
        yield days, times


def _minute(hour: str, minute: str | None, half: str | None) -> int:
    hours, minutes = int(hour), int(minute or 0)
    if minutes > 59 or hours * 60 + minutes > _DAY or (half and not 1 <= hours <= 12):
        raise ValueError(f"{hour}:{minutes:02}{half or ''} is not a time of day")
    return (hours % 12 + 12 * (half == "pm") if half else hours) * 60 + minutes


def _days(first: str, last: str | None) -> list[int]:
    if first in _GROUPS and not last:
        return list(_GROUPS[first])
    start, end = _day(first), _day(last or first)
    return [(start + step) % 7 for step in range((end - start) % 7 + 1)]


def _day(word: str) -> int:
    for day, name in enumerate(_NAMES):
        if len(word) > 1 and f"{name}s".startswith(word):
            return day
    raise ValueError(f"{word[:30]!r} is not a day; {_EXAMPLE}")


def _joined(spans: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Join spans that touch, also across the week's end."""
    joined: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            start, earlier_end = joined.pop()
            end = max(end, earlier_end)
        joined.append((start, end))
    while len(joined) > 1 and joined[-1][1] >= joined[0][0] + _WEEK:
        joined[-1] = (joined[-1][0], max(joined[-1][1], joined.pop(0)[1] + _WEEK))
    return ((0, _WEEK),) if joined[-1][1] - joined[-1][0] >= _WEEK else tuple(joined)


@cache
def _zones() -> dict[str, str]:
    return {name.lower(): name for name in available_timezones() - {"localtime"}}


def zone_name(text: str) -> str:
    """Return a time zone's name as the zone database spells it, or "" for none."""
    if text and text.lower() not in _zones():
        raise ValueError(f"{text!r:.70} is not a time zone; name one such as Europe/Berlin")
    return _zones().get(text.lower(), "")


def checked_hours(text: str) -> str:
    """Return the text if it is empty or can be read as hours."""
    if text:
        Hours.parse(text)
    return text


HoursText = Annotated[Line, AfterValidator(checked_hours)]
ZoneName = Annotated[Line, AfterValidator(zone_name)]
