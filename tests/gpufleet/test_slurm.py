"""Reading Slurm's options, values and scripts."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpufleet.errors import UserError
from gpufleet.slurm import options, script, values
from gpufleet.units import parse_duration

SLURMISH = st.text("0123456789-:,%[]@ =GMBgpuUSR#\"'\\N\n", max_size=30)


def test_options_are_read_as_getopt_reads_them():
    words = [
        "-vN2",
        "-c",
        "4",
        "--job",
        "a b",
        "--exclusive",
        "--nice=5",
        "--tasks-per-node=1",
        "run.sh",
        "-n9",
    ]
    found, rest = options.parse(words, options.SBATCH)
    assert dict(found) == {
        "verbose": "",
        "nodes": "2",
        "cpus-per-task": "4",
        "job-name": "a b",
        "exclusive": "",
        "nice": "5",
        "ntasks-per-node": "1",
    }
    assert rest == ["run.sh", "-n9"]


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("10:30", 11), ("2:00:00", 120), ("1-6", 1800), ("1-0:30", 1470), ("UNLIMITED", 0)],
)
def test_a_time_means_what_it_does_to_slurm(text, minutes):
    assert values.minutes(text) == minutes


@given(st.integers(0, 999), st.integers(0, 23), st.integers(0, 59))
def test_a_time_with_days_means_the_same_in_a_job_file(days, hours, minutes):
    text = f"{days}-{hours:02}:{minutes:02}:00"
    assert parse_duration(text) == 60 * values.minutes(text) == ((days * 24 + hours) * 60 + minutes) * 60


@given(
    st.lists(st.tuples(st.integers(0, 500), st.integers(0, 99), st.integers(1, 9)), min_size=1, max_size=5)
)
def test_an_array_has_each_index_of_its_ranges_once(ranges):
    text = ",".join(f"{low}-{low + more}:{step}" for low, more, step in ranges)
    expected = {n for low, more, step in ranges for n in range(low, low + more + 1) if (n - low) % step == 0}
    assert values.array(f"{text}%3") == (sorted(expected), 3)


def test_a_list_of_hosts_keeps_its_zeros():
    assert values.hosts("gpu[08-10,7],rack[1-2]n[0-1] login") == [
        *("gpu08", "gpu09", "gpu10", "gpu7", "rack1n0", "rack1n1", "rack2n0", "rack2n1", "login")
    ]


@given(SLURMISH)
def test_any_text_is_read_or_refused(text):
    readers = [values.minutes, values.array, values.hosts, values.warning_signal]
    readers += [lambda one: script.read(f"#SBATCH {one}"), lambda one: values.size_mb({"mem": one}, "mem")]
    outcomes = []
    for read in (*readers, lambda one: values.cards({"gres": f"gpu{one}"}, "gres") or ()):
        with contextlib.suppress(UserError):
            outcomes.append(read(text))
    assert None not in outcomes


@pytest.mark.parametrize("read", [values.array, values.hosts])
def test_a_huge_range_is_refused_at_once(read):
    with pytest.raises(UserError):
        read("[0-999999999]")


def test_only_the_variables_that_a_script_names_travel_and_no_secret_among_them():
    shell = {"LR": "1", "HOME": "/me", "HF_TOKEN": "x", "MAX_TOKENS": "9", "OTHER": "2", "SEED": "3"}
    text = "#SBATCH --export=ALL,SEED\necho $LR ${HOME} $HF_TOKEN ${MAX_TOKENS:-1}"
    assert script.exported(script.read(text), shell) == (
        {"LR": "1", "MAX_TOKENS": "9", "SEED": "3"},
        ["HF_TOKEN"],
    )
