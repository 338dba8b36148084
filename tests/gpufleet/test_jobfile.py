import codecs
import contextlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpufleet.errors import UserError
from gpufleet.jobfile import read_job_file
from gpufleet.spec import JobSpec

JOB = """\
name: tune
command: [python, train.py, --lr, "1e-4"]
env: {SEED: "1"}
time_limit: 2h
resources:
  vram: 8GiB
"""


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("jobs") / "job.yaml"

    def read(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_job_file(path)

    return read


def test_the_defaults_are_one_cpu_no_gpu_and_no_retries(read):
    job = read("command: hostname\nresources: {}")
    assert (job.priority, job.preemptible, job.retries, job.time_limit, job.grace) == (50, False, 0, None, 30)
    assert (job.resources.nodes, job.resources.cpus, job.resources.gpus, job.resources.ram) == (1, 1, 0, None)
    assert read(JOB).resources.gpus == 1


@pytest.mark.parametrize(
    "variant",
    [
        codecs.BOM_UTF8 + JOB.replace("\n", "\r\n").encode(),
        JOB.encode("utf-16"),
        "---\n" + JOB.replace("time_limit", "Time-Limit").replace("vram: 8GiB", "VRAM: 8 gb"),
        JOB.replace('"', ""),
        json.dumps(yaml.safe_load(JOB), indent="\t"),
    ],
)
def test_a_job_file_as_people_save_it_reads_like_the_clean_one(read, variant):
    assert read(variant) == read(JOB)


def test_yaml_scalars_stay_as_they_were_typed(read):
    job = read("kind: adapter\nenv: {A: no, B: 010, C: 1.10}\nadapter: {base_model: m, dataset: d, lr: 1e-4}")
    assert (job.adapter.lr, job.env) == (0.0001, {"A": "no", "B": "010", "C": "1.10"})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (JOB + "name: again\n", "line 7: the key 'name' stands twice"),
        (JOB.replace("  vram", "\tvram"), "spaces, not tabs"),
        (JOB + "code: .\nworkdir: /x\n", "workdir: can't be used with code"),
        ("just words", "not a job"),
        ("#" * 2**21, "1 MiB at most"),
        ("[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_job_file_is_refused_with_cause_and_remedy(read, text, words):
    with pytest.raises(UserError, match=words):
        read(text)


@settings(max_examples=300)
@given(st.integers(0, len(JOB)), st.integers(0, 8), st.text("\"':,[]{}\n\t-&*!?|%@ 0\0é", max_size=4))
def test_any_damage_gives_a_job_that_reads_back_or_a_clear_refusal(read, at, cut, inserted):
    with contextlib.suppress(UserError):
        job = read(JOB[:at] + inserted + JOB[at + cut :])
        assert JobSpec.model_validate(job.to_json()) == job


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parents[2].glob("examples/*.yaml")), ids=lambda p: p.name
)
def test_the_examples_are_valid_jobs(path):
    assert read_job_file(path).name
