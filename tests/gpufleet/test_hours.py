"""Lending hours, and times as people type them."""

import random
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.errors import UserError
from gpufleet.hours import Hours, zone_name
from gpufleet.moments import read_moment

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


@pytest.mark.parametrize(
    "text",
    [
        "mon-fri 19:00-8:00, sat, sun",
        "Weekdays 7pm to 8am; weekends",
        "Mo\N{EN DASH}Fr 19.00\N{EN DASH}08.00; Sa-Su 00:00-24:00",
        "Monday to Friday: 19-8;Saturdays,Sundays;",
    ],
)
def test_hours_are_read_however_they_are_spelt(text):
    assert Hours.parse(text) == Hours.parse("Mon-Fri 19:00-08:00; Sat-Sun")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("19:00", "can't be read"),
        ("nights", "'nights' is not a day"),
        ("19:00-25:00", "not a time of day"),
        ("9-5", "by day or by night"),
        ("9-9", "has no length"),
        ("19-8 Sat", "put the days first"),
        ("19:00-08:00 Europe/Berlin", "time_zone"),
        (";", "names no hours"),
    ],
)
def test_unclear_hours_are_refused_with_the_cause(text, said):
    with pytest.raises(ValueError, match=said):
        Hours.parse(text)


@given(st.text("0123456789:-;, apmonsu\N{ARABIC-INDIC DIGIT ONE}", max_size=20))
def test_any_text_is_read_or_refused(text):
    try:
        assert all(start < end for start, end in Hours.parse(text).spans)
    except ValueError as error:
        assert "invalid literal" not in str(error)


@pytest.mark.parametrize("name", ["Europe/Berlin", "America/Havana", "Australia/Lord_Howe"])
@pytest.mark.parametrize("seed", range(8))
def test_periods_agree_with_the_wall_clock_also_when_it_changes(name, seed):
    rng, zone = random.Random(seed), ZoneInfo(name)
    rules = [(rng.randrange(7), *rng.sample(range(0, 1440, 30), 2)) for _ in range(5)] + [(5, 1320, 150)]
    text = "; ".join(f"{DAYS[day]} {a // 60}:{a % 60:02}-{b // 60:02}:{b % 60:02}" for day, a, b in rules)
    week = {(day * 1440 + a + step) % 10080 for day, a, b in rules for step in range((b - a) % 1440)}
    for since in (datetime(2027, 3, 10, tzinfo=UTC), datetime(2027, 9, 30, tzinfo=UTC)):
        periods = list(Hours.parse(text).between(since, since + timedelta(40), zone))
        for moment in (since + timedelta(minutes=30 * step) for step in range(40 * 48)):
            wall, is_lent = moment.astimezone(zone), any(start <= moment < end for start, end in periods)
            is_within = wall.weekday() * 1440 + wall.hour * 60 + wall.minute in week
            before, after = (
                (moment + timedelta(hours=by)).astimezone(zone).utcoffset() for by in (-1.5, 1.5)
            )
            assert is_lent == is_within or (is_within and before != after), (text, wall)


def test_a_zone_may_be_in_any_letter_case():
    assert zone_name("europe/berlin") == "Europe/Berlin"
    with pytest.raises(ValueError, match="not a time zone"):
        zone_name("../Berlin")


@pytest.fixture
def in_berlin():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "Europe/Berlin")
        time.tzset()
        yield datetime(2027, 3, 27, 12)
    time.tzset()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("18:00", "2027-03-27T18:00+01:00"),
        ("9:00", "2027-03-28T09:00+02:00"),
        ("Tomorrow 18:00", "2027-03-28T18:00+02:00"),
        ("+24h", "2027-03-28T13:00+02:00"),
        ("in 90m", "2027-03-27T13:30+01:00"),
        ("2027-04-01 09:00", "2027-04-01T09:00+02:00"),
        ("2027-04-01T09:00Z", "2027-04-01T09:00+00:00"),
    ],
)
def test_a_time_is_read_in_the_typists_zone(in_berlin, text, meant):
    assert read_moment(text, in_berlin).isoformat("T", "minutes") == meant


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("2:30", "clocks change"),
        ("2027-10-31 02:30", "clocks change"),
        ("25:00", "not a time"),
        ("+2", "not a time"),
    ],
)
def test_an_unclear_time_is_refused(in_berlin, text, said):
    with pytest.raises(UserError, match=said):
        read_moment(text, in_berlin)
