"""Finding things: among jobs, in a log, and among a job's files."""

import io
import random
import uuid
import zipfile

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from fleet.cluster import intervals, node_cache
from fleet.jobs.storage import log_files
from gpufleet import wire
from tests.fleet.standins import card
from tests.fleet.test_steering import sweep_of


def found(api, **filters):
    return [job["id"] for job in api.get("/jobs", **filters).json()["items"]]


def test_a_search_finds_names_and_ids_and_gives_no_private_command_away(api, host, person):
    host()
    ann, bob = person("ann"), person("bob")
    named, unnamed = ann.submit(name="100% ResNet"), ann.submit("train --key hunter2")
    assert found(bob, q="resnet") == found(bob, q="0%") == found(bob, q=f"#{named}") == [named]
    assert (found(ann, q="hunter"), found(bob, q="hunter"), found(bob, q="_")) == ([unnamed], [], [])
    assert f'id="job-{unnamed}"' not in bob.page("/jobs?q=hunter")
    assert f'id="job-{unnamed}"' in ann.page("/jobs?q=hunter&state=running&owner=ann")


def test_the_number_of_queries_does_not_grow_with_the_jobs(api, host, monkeypatch):
    monkeypatch.setattr(intervals._Count, "get", lambda count: 0)  # These count again when a timer says so.
    node = host(cards=[card(0), card(1)], cpus=64)
    paths = [
        "/",
        "/jobs",
        "/sweeps",
        "/timeline",
        "/accuracy",
        "/reports",
        "/nodes/birch",
        "/audit",
        "/metrics",
    ]
    paths += [f"/api/v1/{name}" for name in ("jobs", "sweeps", "nodes", "usage", "projects", "audit")]

    def queries_after_more_jobs(rounds):
        for _ in range(rounds):
            _, jobs = sweep_of(api, 3, resources={"vram": "1GiB"}, max_parallel=1)
            node.start()
            node.end(jobs[0])
            api.submit(None, kind="hold", resources={"vram": "1GiB"})
            node.start()
        counts = {}
        for path in paths:
            node_cache.forget()
            with CaptureQueriesContext(connection) as queries:
                api.page(path)
            counts[path] = len(queries)
        return counts

    few, many = queries_after_more_jobs(1), queries_after_more_jobs(3)
    assert [path for path in paths if many[path] > few[path]] == []


@pytest.mark.parametrize("seed", range(20))
def test_a_log_search_finds_each_matching_line_once_wherever_blocks_and_pages_end(seed, monkeypatch):
    chance, launch = random.Random(seed), uuid.uuid4()
    monkeypatch.setattr(log_files, "MIB", chance.randint(1, 50))
    monkeypatch.setattr(log_files, "SEARCHED_AT_ONCE", chance.randint(1, 200))
    lines = ["".join(chance.choices("abAB é", k=chance.randint(0, 12))) for _ in range(80)]
    data = "".join(line + chance.choice("\n\r") for line in lines).encode()
    log_files.append(launch, "log", wire.Chunk(offset=0, data=data, size=len(data)), final=False)
    matches, cursor = [], 0
    while cursor is not None:
        page, cursor = log_files.search(launch, "log", "aB", cursor, chance.randint(1, 5))
        matches += page
    assert [one.text for one in matches] == [line for line in lines if "ab" in line.lower()]
    assert all(data[one.offset :].startswith(one.text.encode()) for one in matches)


def test_files_are_browsed_by_folder_previewed_as_text_and_zipped(api, host):
    node, job = host(), api.submit()
    node.start()
    for path in ("plots/a.html", "plots/deep/b", "Plots/c", "top"):
        node.put(job, path, b"<script>alert(1)</script>")
    node.end(job)
    folder = api.page(f"/jobs/{job}/files?path=plots/")
    assert ">deep/<" in folder and ">a.html<" in folder and ">c<" not in folder
    assert "&lt;script&gt;alert" in api.page(f"/jobs/{job}/files?path=plots/a.html")
    packed = b"".join(api.get(f"/jobs/{job}/artifacts.zip", folder="plots"))
    assert sorted(zipfile.ZipFile(io.BytesIO(packed)).namelist()) == ["plots/a.html", "plots/deep/b"]


def test_a_failed_job_opens_on_its_cause_and_last_lines(api, host):
    node, job = host(), api.submit()
    node.start()
    node.end(
        job,
        "exit_code",
        detail="It broke.",
        log=b"first\n" + b"more\n" * 50 + b"1%\r\x1b[31mKeyError\x1b[0m\n",
    )
    cause = api.page(f"/jobs/{job}").partition('id="cause"')[2].partition("</div>")[0]
    assert "It broke." in cause and "more\nKeyError\n" in cause and "first" not in cause
