import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet import units


@pytest.mark.parametrize("text", ["8G", "8GB", "8GiB", "8gib", " 8 gb ", "8192MiB", "8.0g"])
def test_every_spelling_of_a_gigabyte_means_1024_cubed(text):
    assert units.parse_size(text) == 8192


@pytest.mark.parametrize("text", [8, "8", "-1GiB", "0GiB", "GiB", "1e3GiB", "8 gallons", "٨GiB", None])
def test_what_is_no_size_is_refused_with_a_remedy(text):
    with pytest.raises(ValueError, match=r"write|give"):
        units.parse_size(text)


@pytest.mark.parametrize("text", ["90m", "1h30m", "1.5H", "1 hour 30 min", "01:30:00", "5400s"])
def test_durations_read_as_people_write_them(text):
    assert units.parse_duration(text) == 5400


@given(st.integers(1, units.MAX_SIZE_MB), st.integers(0, 10**9))
def test_written_sizes_and_durations_read_back_unchanged(size_mb, milliseconds):
    assert units.parse_size(units.exact_size(size_mb)) == size_mb
    assert units.parse_duration(units.exact_duration(milliseconds / 1000)) == milliseconds / 1000


@given(st.text() | st.from_regex(r"[0-9. :]{0,20}[a-zA-Z ]{0,4}", fullmatch=True))
def test_any_text_gives_a_number_in_range_or_a_value_error(text):
    with contextlib.suppress(ValueError):
        assert 0 < units.parse_size(text) <= units.MAX_SIZE_MB
    with contextlib.suppress(ValueError):
        assert 0 <= units.parse_duration(text) <= units.MAX_DURATION_S
