"""Reading the simulator's files, however they were saved."""

import csv
import gzip
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from scheduler import Request
from scheduler.sim.tables import FileProblem
from scheduler.sim.traces import read_jobs, read_nodes

JOBS = "id,submit_s,user,gpus,gpu_fraction,cpus,duration_s\nj1,0,zoë,1,0.5,2,1200\nj2,5,bob,2,1,4,60\n"
SACCT = """\
JobID|User|JobName|Submit|ElapsedRaw|Timelimit|NNodes|AllocTRES|State
7|ann|a|b "c|2024-05-01T09:00:00|3600|1-00:00:00|2|cpu=16,gres/gpu=8,mem=64G,node=2|COMPLETED
7.batch||batch|2024-05-01T09:00:00|3600||1|cpu=8,gres/gpu=4,mem=32G,node=1|COMPLETED
8_1|bob|sweep|2024-05-01T09:10:00|60|UNLIMITED|1|cpu=1,gres/gpu:a100=1,mem=500M,node=1|CANCELLED by 12
9|bob|sweep|2024-05-01T09:20:00|0|30:00|1||PENDING
"""
FORMS = {
    "BOM": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "title and blank rows": lambda text: f"Jobs in May\n\n{text}\n\n".encode(),
    "upper-case header": lambda text: (text[: text.index("\n")].upper() + text[text.index("\n") :]).encode(),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("traces") / "trace.csv"

    def save(data):
        path.write_bytes(data.encode() if isinstance(data, str) else data)
        return path

    return save


@pytest.mark.parametrize("text", [JOBS, SACCT], ids=["csv", "sacct"])
@pytest.mark.parametrize("form", FORMS)
def test_the_way_a_file_was_saved_changes_nothing(saved, text, form):
    assert read_jobs(saved(FORMS[form](text)), timed=True) == read_jobs(saved(text), timed=True)


def test_semicolons_with_decimal_commas_read_like_the_plain_file(saved):
    european = JOBS.replace(",", ";").replace("0.5", "0,5").replace("1200", "1.200")
    assert read_jobs(saved(european), timed=True) == read_jobs(saved(JOBS), timed=True)


@pytest.mark.parametrize("elapsed", ["3600", "3,600", "3\u00a0600", "3.6E+03"])
def test_sacct_output_saved_again_by_a_spreadsheet_reads_the_same(saved, elapsed):
    plain = SACCT.replace('a|b "c', "train")
    text = io.StringIO()
    csv.writer(text).writerows(line.split("|") for line in plain.replace("3600", elapsed).splitlines())
    assert read_jobs(saved(text.getvalue()), timed=True) == read_jobs(saved(plain), timed=True)


def test_sacct_gives_one_job_per_allocation_that_ran(saved):
    gang, cancelled = read_jobs(saved(SACCT), timed=True)
    assert (gang.id, gang.submit_s, gang.duration_s, gang.work.time_limit_s) == ("7", 0, 3600, 86400)
    assert (gang.work.name, gang.work.request) == ('a|b "c', Request(2, 4, cpus=8, ram_mb=32768))
    assert (cancelled.submit_s, cancelled.outcome, cancelled.work.request.gpus) == (600, "cancelled", 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header line with the columns duration_s, gpus, id, submit_s"),
        (JOBS.splitlines()[0], "no jobs under the header"),
        (JOBS.replace("j2", "j1"), "line 3: id 'j1' is also on line 2"),
        (JOBS.replace("1200", "20min"), "line 2: duration_s is '20min'"),
        (JOBS.replace("bob,2", "bob,-2"), "line 3: gpus is '-2'"),
        (JOBS.replace("0.5", "50"), "line 2: gpu_fraction is 50"),
        (JOBS + "Exported by ann\n", "line 4: this is not a full row"),
        ("id;gpus;submit_s;duration_s\n1;1;0;1.200\n", "could mean two things"),
        ("JobID|User|State\n1|ann|COMPLETED\n", "use sacct --parsable2 --format="),
        (SACCT.replace("2024-05-01T09:10:00", "01/05/24"), "line 4: submit is '01/05/24'"),
        (SACCT.replace("mem=500M", "mem=infG"), "line 4: can't read the resources"),
        (b"PK\x03\x04", "save the sheet as CSV"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(saved, text, message):
    with pytest.raises(FileProblem, match=message):
        read_jobs(saved(text), timed=True)


@given(
    st.lists(st.tuples(st.integers(0, 8), st.integers(0, 10**7)), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.permutations(range(3)),
)
def test_nodes_are_read_back_in_any_dialect_and_column_order(saved, sizes, delimiter, quoting, order):
    rows = [(f"rack {at}, left", gpus, ram_mb) for at, (gpus, ram_mb) in enumerate(sizes)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerows([row[at] for at in order] for row in [("Name", "GPUs", "RAM (MB)"), *rows])
    assert [(node.name, len(node.cards), node.ram_mb) for node in read_nodes(saved(text.getvalue()))] == rows


@given(
    st.sampled_from([JOBS, SACCT]),
    st.integers(0, 400),
    st.integers(0, 30),
    st.text('0-.,|"\n=GinfE ', max_size=4),
)
def test_a_damaged_file_is_read_sanely_or_refused_by_name(saved, text, at, cut, noise):
    path = saved(text[:at] + noise + text[at + cut :])
    try:
        jobs = read_jobs(path, timed=True)
    except FileProblem as problem:
        assert str(path) in str(problem)
    else:
        assert all(
            job.submit_s >= 0 and job.work.request.gpus >= 0 and job.work.request.cpus >= 0 for job in jobs
        )
