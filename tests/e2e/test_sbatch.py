"""Slurm's batch scripts on real workers, and beside Debian's Slurm."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from gpufleet import Client
from tests.slurm import comparison
from tests.support.lab import gate
from tests.support.programs import needs_root, program

# benchmarks.sbatch runs all.
QUICK = ["one-card", "array", "tasks", "two-nodes", "two-nodes-one-folder", "pipeline"]


@pytest.fixture(scope="module")
def lab(server):
    comparison.add_nodes(server)
    return server


def sbatch(lab, folder, script, *options, **env):
    (folder / "job.sbatch").write_bytes(script if isinstance(script, bytes) else script.encode())
    return json.loads(lab.cli("sbatch", "--json", *options, "job.sbatch", cwd=folder, env=env).stdout)["id"]


def test_scripts_leave_the_same_files_and_exit_codes_as_on_slurm(lab, tmp_path):
    needs_root("make a network namespace for Slurm")
    program("sbatch", "slurmctld slurmd slurm-client munge")
    with ThreadPoolExecutor(1) as beside:
        of_slurm = beside.submit(comparison.on_slurm, QUICK, tmp_path / "slurm")
        ours = comparison.on_gpufleet(QUICK, tmp_path / "ours", lab)
    assert ours == of_slurm.result()
    assert ("stage-c", "c, after: stage-a stage-b\n") in ours["pipeline"]["files"]


def test_a_signal_comes_before_the_limit_and_a_requeued_script_finds_its_files(lab, tmp_path):
    left = comparison.on_gpufleet(["warned", "tasks-warned", "requeued"], tmp_path, lab)
    assert ("slurm-ID.out", "saving before the limit\n") in left["warned"]["files"]
    assert ("slurm-ID.out", "warned\nwarned\nthe script was not\n") in left["tasks-warned"]["files"]
    assert ("runs.txt", "restart 0, saved: \nrestart 1, saved: 40\n") in left["requeued"]["files"]


def test_what_has_no_effect_is_named_and_a_secret_stays_in_the_shell(lab, tmp_path):
    script = (
        '\ufeff#!/bin/bash\r\n#SBATCH --qos=high -p debug\r\nmodule load cuda\r\necho "$LR [$HF_TOKEN]"\r\n'
    )
    job = lab.ended(sbatch(lab, tmp_path, script, LR="0.1", HF_TOKEN="hunter2", UNUSED="1"))
    assert (job["state"], job["spec"]["env"]) == ("succeeded", {"LR": "0.1"})
    assert all(name in lab.events(job["id"]) for name in ("--qos=high", "--partition=debug", "`module`"))
    assert lab.log(job["id"]).decode().splitlines()[-1] == "0.1 []"
    assert lab.files(job["id"]) == {f"workdir/slurm-{job['id']}.out": lab.log(job["id"])}


def test_run_points_an_array_script_to_sbatch_and_submit_takes_it(lab, tmp_path):
    (script := tmp_path / "array.sbatch").write_text("#!/bin/bash\n#SBATCH --array=0-1\necho hi\n")
    script.chmod(0o755)
    for command in (["./array.sbatch"], ["bash", "array.sbatch"]):
        refused = lab.cli("run", "--code", ".", "--", *command, cwd=tmp_path, check=False)
        assert refused.returncode and "gpufleet sbatch" in refused.stderr
    by_rest = lab.run("./array.sbatch", workdir=str(tmp_path))
    assert by_rest["reason"] == "setup_failed" and "gpufleet sbatch" in by_rest["detail"]
    sweep = json.loads(lab.cli("submit", "--json", "--wait", script, cwd=tmp_path).stdout)
    assert sweep["counts"] == {"succeeded": 2}


def test_a_file_that_two_nodes_write_is_kept_twice_and_the_log_says_so(lab, tmp_path):
    job = sbatch(lab, tmp_path, "srun bash -c 'echo $SLURM_PROCID > same'", "-N2", "-o/dev/null")
    other = lab.ended(job)["attempts"][0]["nodes"][1]
    assert lab.files(job) == {"workdir/same": b"0\n", f"workdir/same.from-{other}": b"1\n"}
    assert b"same was written on two nodes" in lab.log(job)


def test_cancelled_tasks_get_one_sigterm_and_what_they_save_on_any_node_is_kept(lab, tmp_path):
    task = 'trap "sleep 0.5; echo saved >> save-$SLURM_PROCID; exit" TERM; '
    task += "echo up $SLURM_PROCID; sleep 600 & wait"
    job = sbatch(lab, tmp_path, f"srun bash -c '{task}'", "-N2", "-o/dev/null")
    for rank in (0, 1):
        lab.printed(job, f"up {rank}")
    lab.post(f"/jobs/{job}/cancel")
    assert lab.ended(job)["state"] == "cancelled"
    assert lab.files(job) == {"workdir/save-0": b"saved\n", "workdir/save-1": b"saved\n"}


def test_an_edited_time_limit_holds_and_wait_tells_how_jobs_ended(lab, tmp_path):
    cut, spared = lab.submit("sleep 600", time_limit="1h"), lab.submit(gate(tmp_path / "go"), time_limit="1h")
    for job in (cut, spared):
        lab.wait_for(job, lambda job: job["started_at"])
    with Client(lab.url, lab.connection.token) as client:
        client.edit(spared, {"time_limit": None})
    assert lab.cli("wait", spared, "--timeout", "0s", check=False).returncode == 124
    refusal = json.loads(lab.cli("edit", cut, "time_limit=0.1s", "--json", check=False).stdout)
    assert "is over already" in refusal["detail"]
    lab.http.patch(
        f"/jobs/{cut}", json={"time_limit": f"{seconds_run(lab, cut) + 5:.0f}s"}
    ).raise_for_status()
    (tmp_path / "go").touch()
    waited = lab.cli("wait", spared, cut, "--json", check=False)
    assert (waited.returncode, [job["reason"] for job in json.loads(waited.stdout)]) == (
        143,
        ["completed", "time_limit"],
    )


def seconds_run(lab, job):
    return (datetime.now(UTC) - datetime.fromisoformat(lab.job(job)["started_at"])).total_seconds()


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["status", "999999"], "no job 999999"),
        (["run", "--gpus", "many"], "--gpus"),
        (["sbatch", "--tim=5"], "could be --time or --time-min"),
    ],
)
def test_an_error_is_json_under_json(lab, words, told):
    done = lab.cli(words[0], "--json", *words[1:], check=False)
    assert done.returncode and told in json.loads(done.stdout)["detail"] and told in done.stderr


def test_a_scripts_own_activation_lines_never_leave_it_on_another_python(lab, tmp_path, tmp_path_factory):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", venv := tmp_path_factory.mktemp("venv")], check=True
    )
    (tmp_path / "my.bashrc").write_text("PATH=/usr/bin:/bin\n")
    show = 'command -v python; srun true; cd "$SLURM_TMPDIR"'
    for line in ("source .venv/bin/activate", "conda activate no-such-one"):
        job = lab.ended(sbatch(lab, tmp_path, f"{line}\n{show}"))
        assert job["state"] == "failed" and "would run on another Python" in job["detail"]
    lines = [
        "#!/bin/bash -l",
        "set -eu",
        "source .venv/bin/activate",
        "conda activate mine",
        ". ./my.bashrc",
        show,
    ]
    job = lab.ended(sbatch(lab, tmp_path, "\n".join(lines), "--environment", venv))
    assert job["state"] == "succeeded" and lab.log(job["id"]).decode().endswith(f"{venv}/bin/python\n")
    assert lab.run("#!/bin/bash -l\ncommand -v python", environment=str(venv))["log"].endswith(
        f"{venv}/bin/python\n"
    )


def test_a_file_that_an_arrays_tasks_all_write_and_an_ignored_input_are_named(lab, tmp_path):
    array = lab.cli(
        "sbatch", "--parsable", "-a0-1%1", "--wrap", "echo $SLURM_ARRAY_TASK_ID >> all", cwd=tmp_path
    )
    (tmp_path / ".gitignore").write_text("data\n")
    (tmp_path / "data").touch()
    options = [
        "--parsable",
        f"--dependency=afterok:{array.stdout.strip()}",
        "--wrap",
        "cat all*; : data $SCRATCH",
    ]
    gather = lab.cli("sbatch", *options, cwd=tmp_path)
    assert "Not sent, as it is ignored: data." in gather.stderr and "It reads $SCRATCH" in gather.stderr
    job = lab.ended(int(gather.stdout))["id"]
    assert lab.log(job) == b"1\n0\n" and "Several jobs before it wrote all" in lab.events(job)
