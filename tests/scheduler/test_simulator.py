"""The simulator's command line."""

import csv
import subprocess
import sys
from pathlib import Path

import pytest

from scheduler.sim.cli import main

GPUFLEET = Path(sys.executable).with_name("gpufleet")
NODES = "name,cpus,ram_mb,gpus,gpu_type,vram_mb\na,16,65536,2,T4,16384\nb,16,65536,2,G2,\n"
HEADER = "id,submit_s,user,name,gpus,gpu_fraction,cpus,ram_mb,gpu_types,duration_s,state\n"


def timed(*jobs):
    return HEADER + "".join(
        f"{name},{at},ann,,{gpus},1,,,,{seconds},COMPLETED\n" for name, at, gpus, seconds in jobs
    )


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a command in this process, or by starting `program`."""
    monkeypatch.chdir(tmp_path)

    def run(command, jobs, *options, out="out.csv", program=None):
        (tmp_path / "nodes.csv").write_text(NODES)
        (tmp_path / "jobs.csv").write_text(jobs)
        files = ["--jobs", "jobs.csv", "--out", out] + ["--nodes", "nodes.csv"] * (command != "predict")
        arguments = [command, *files, *options]
        if program:
            return subprocess.run([*program, *arguments], capture_output=True, text=True)
        with pytest.raises(SystemExit) as exited:
            sys.exit(main(arguments))
        return subprocess.CompletedProcess(arguments, exited.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def sim(run, tmp_path):
    """The rows written, by id, and the summary."""

    def sim(*arguments):
        done = run(*arguments)
        assert done.returncode == 0, done.stderr
        with (tmp_path / "out.csv").open() as file:
            return {row.pop("id"): row for row in csv.DictReader(file)}, done.stdout

    return sim


def test_gpufleet_sim_passes_on_the_summary_and_the_exit_status(run):
    done = run("replay", timed(("1", 0, 1, 5)), program=[GPUFLEET, "sim"])
    assert done.returncode == 0 and "1 of 1" in done.stdout
    done = run("replay", timed(("1", 0, "two", 5)), program=[GPUFLEET, "sim"])
    assert done.returncode == 2 and "gpus is 'two'" in done.stderr and "Traceback" not in done.stderr


def test_pack_places_in_file_order_and_turns_the_rest_away(sim):
    asks = {"half": "1,0.5,1,1,T4", "other": "1,0.5,1,1,T4", "pair": "2,1,1,1,", "late": "2,1,1,1,"}
    rows, summary = sim("pack", HEADER + "".join(f"{name},,,,{ask},,\n" for name, ask in asks.items()))
    assert rows["half"] == rows["other"] == {"node": "a", "gpus": "0"}
    assert (rows["pair"], rows["late"]) == ({"node": "b", "gpus": "0|1"}, {"node": "", "gpus": ""})
    assert "75.00%" in summary


def test_predict_knows_only_what_had_ended_at_submit(sim):
    rows, summary = sim("predict", timed(("1", 0, 1, 100), ("2", 50, 1, 100), ("3", 500, 1, 9999)))
    assert rows["1"] == rows["2"] == {"p50_s": "", "p90_s": ""}
    assert 100 == float(rows["3"]["p50_s"]) <= float(rows["3"]["p90_s"]) and "within 2x" in summary


def test_replay_queues_quotes_and_spreads_a_large_job_over_whole_nodes(sim):
    jobs = timed(("first", 0, 1, 100), ("wide", 200, 3, 100), ("next", 210, 1, 100), ("huge", 220, 64, 1))
    rows, summary = sim("replay", jobs)
    assert rows["wide"] == {"start_s": "200", "nodes": "a|b", "predicted_start_s": "200"}
    assert (rows["next"]["start_s"], rows["next"]["predicted_start_s"]) == ("300", "300")
    assert rows["huge"]["start_s"] == "" and "could never fit" in summary


def test_replay_backfills_where_fifo_keeps_the_order(sim):
    jobs = timed(("1", 0, 2, 100), ("2", 0, 1, 100), ("3", 1, 2, 100), ("4", 2, 1, 10))
    assert sim("replay", jobs, "--policy", "fifo")[0]["4"]["start_s"] == "100"
    limited = jobs.replace("state\n", "state,time_limit_s\n").replace("10,COMPLETED", "10,COMPLETED,20")
    assert sim("replay", limited)[0]["4"]["start_s"] == "2"


def test_replay_reads_sacct_output(sim):
    rows, _ = sim(
        "replay",
        "JobID|User|Submit|Elapsed|AllocTRES|State\n"
        "1|ann|2024-05-01T09:00:00|01:00:00|cpu=4,gres/gpu=4,node=2|COMPLETED\n"
        "1.0||2024-05-01T09:00:00|01:00:00|cpu=4,gres/gpu=4,node=2|COMPLETED\n"
        "2|bob|2024-05-01T09:01:00|00:10:00|cpu=1,gres/gpu=1,node=1|FAILED\n",
    )
    assert {job_id: row["start_s"] for job_id, row in rows.items()} == {"1": "0", "2": "3600"}


@pytest.mark.parametrize(
    ("options", "out", "message"),
    [
        ([], "out.csv", "jobs.csv, line 2: gpus is 'two'"),
        (["--jobs", "missing.csv"], "out.csv", "can't read missing.csv"),
        (["--policy", "magic"], "out.csv", "best-fit"),
        ([], "jobs.csv", "would overwrite the input"),
        ([], "nowhere/out.csv", "a folder that exists"),
    ],
)
def test_bad_input_gets_a_message_and_no_traceback(run, tmp_path, options, out, message):
    done = run("replay", timed(("1", 0, "two", 5)), *options, out=out)
    assert done.returncode == 2 and message in done.stderr
    assert not (tmp_path / "out.csv").exists()
