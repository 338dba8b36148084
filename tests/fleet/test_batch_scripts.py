"""The job that a Slurm script stands for."""

import pytest

from fleet.inventory.models import Node
from gpufleet.slurm.options import SBATCH
from tests.fleet.standins import card, plan


@pytest.fixture
def translate(api, host):
    host("birch", [card(name="NVIDIA A100-SXM4-80GB")])
    host("cedar", [card()])
    Node.objects.filter(name="birch").update(labels={"partition": "big", "net": "ib"})
    return lambda line, **more: api.post(
        "/jobs/from-sbatch", {"script": f"#SBATCH {line}\nid\n", **more}
    ).json()


@pytest.mark.parametrize(
    ("line", "resources"),
    [
        ("-n8 --ntasks-per-node=4 -c2 --mem-per-cpu=1G", {"nodes": 2, "cpus": 8, "ram": "8GiB"}),
        ("-N2-4 --gpus=a100:4 --mem=0", {"nodes": 2, "gpus": 2, "gpu_types": ["a100"], "ram": None}),
        ("--gres=gpu --mem=1500", {"gpus": 1, "ram": "1500MiB"}),
        ("-p big -C ib", {"labels": {"partition": "big", "net": "ib"}}),
        ("-G1 -C 'a100|h100'", {"gpu_types": ["a100"]}),
        ("-x gpu[1-2]", {"exclude": ["gpu1", "gpu2"]}),
        ("-w birch,cedar", {"nodes": 2}),
    ],
)
def test_its_options_become_resources(translate, line, resources):
    found = translate(line)["resources"]
    assert {key: found.get(key) for key in resources} == resources


@pytest.mark.parametrize(
    ("line", "told"),
    [
        ("-p small", "the partitions are big"),
        ("-C avx512", "avx512"),
        ("--gres=shard:2", "resources.vram"),
        ("--mem=1.5G", "--mem=1.5G"),
        ("-d afternotok:1", "afterok"),
        ("--gress=gpu:1", "line 1: --gress is not an option that gpufleet knows; did you mean --gres?"),
        ("--time=$LIMIT", "--time=$LIMIT"),
        ("hetjob", "unlike parts"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(translate, line, told):
    assert told in translate(line)["detail"]


def test_no_option_is_ignored_silently(translate):
    of_the_command_line = {"parsable", "quiet", "test-only", "verbose", "wait", "wrap"}
    plain = translate("-G1")
    for entry in SBATCH.split():
        name = entry.rpartition(",")[2].rstrip("=?")
        value = "A=2" if name == "export" else "2"
        job = translate("-G1", options=[f"--{name}" + f"={value}" * entry.endswith("=")])
        assert job != plain or name in of_the_command_line, name


def test_begin_is_in_the_zone_of_who_submits(translate):
    job = translate("--begin=2030-01-31T18:00", now="2029-01-01T00:00+05:00")
    assert job["start_at"] == "2030-01-31T18:00:00+05:00"


def test_a_script_pasted_into_the_form_is_an_array_and_waits_for_a_worker_that_can_run_it(api, host):
    node = host()
    script = "#!/bin/bash\r\n#SBATCH --array=1-2\r\nid\r\n"
    assert api.browser.post("/submit", {"kind": "file", "file": script}).url.startswith("/sweeps/")
    del node.facts["trainer_version"]
    node.sync()
    plan()
    assert node.start() == []
    assert "up-to-date worker" in api.get("/jobs").json()["items"][0]["placement"]["summary"]


def test_an_arrays_id_stands_for_all_its_tasks_in_a_dependency(api, translate):
    tasks = api.post("/sweeps", translate("-a 5-7 -J prepare")).json()["job_ids"]
    assert translate(f"-d afterok:{tasks[0]}")["after"] == tasks
    assert translate(f"-d afterany:{tasks[0]}_6")["after_any"] == [tasks[1]]
    assert translate("-d singleton -J prepare")["after_any"] == tasks
