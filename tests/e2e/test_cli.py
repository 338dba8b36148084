import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.inbox import inbox
from tests.support.lab import gate
from tests.support.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch", "--simulate", "rtx-4090:24564", "--cpus", 4)
    return server


def test_the_example_job_runs_and_its_files_download(lab, tmp_path):
    job = lab.cli_json("submit", EXAMPLES / "command.yaml", "--wait")
    assert (job["state"], job["progress"]) == ("succeeded", {"step": 50, "total_steps": 50})
    assert "The slope is 2.98" in lab.cli("logs", job["id"]).stdout
    lab.cli("download", job["id"], "--out", tmp_path)
    assert json.loads((tmp_path / "model.json").read_text())["step"] == 50


def test_wait_exits_with_the_jobs_status_and_keeps_notices_out_of_its_output(lab):
    result = lab.cli("run", "--wait", "--", "sh", "-c", "echo out; echo err >&2; exit 9", check=False)
    assert (result.returncode, result.stdout) == (9, "out\nerr\n")
    assert "failed" in result.stderr


def test_arguments_reach_the_job_as_they_are(lab):
    words = ["$(id)", "a b", "--json", "*", "'"]
    assert lab.cli("run", "--wait", "--", "printf", "%s\\n", *words).stdout.splitlines() == words


def test_the_raw_log_holds_the_jobs_bytes_whatever_they_are(lab):
    job = lab.run([sys.executable, "-c", "import os; os.write(1, bytes(range(256)) * 100)"])
    assert lab.log(job["id"]) == bytes(range(256)) * 100
    assert lab.log(job["id"], offset=25599) == b"\xff"


def test_output_files_arrive_whatever_they_are_called(lab):
    job = lab.run(["sh", "-c", 'cd "$GPUFLEET_OUTPUT_DIR" && touch "$@"', "sh", "a\n", "b?#%2F \r"])
    assert {file["path"] for file in lab.get(f"/jobs/{job['id']}/artifacts")["items"]} == {
        "a\\n",
        "b?#%2F \r",
    }


def test_a_folder_with_its_own_trainer_and_scheduler_modules_runs_with_those(lab, tmp_path):
    for name in ("trainer", "scheduler", "worker"):
        (tmp_path / f"{name}.py").write_text("MINE = True")
    code = "import gpufleet, trainer, scheduler, worker; print(trainer.MINE, scheduler.MINE, worker.MINE)"
    printed = lab.cli("run", "--code", ".", "--wait", "--", "python", "-c", code, cwd=tmp_path).stdout
    assert printed == "True True True\n"


def test_a_dry_run_explains_and_submits_nothing(lab):
    before = len(lab.cli_json("jobs"))
    assert "birch" in lab.cli("run", "--vram", "8GiB", "--dry-run", "--", "true").stdout
    assert len(lab.cli_json("jobs")) == before


def test_lists_show_a_running_job_and_label_its_card_as_simulated(lab, tmp_path):
    job = lab.submit(gate(tmp_path / "never"), name="[bold]mine", resources={"vram": "8GiB"})
    lab.wait_for(job, lambda job: job["started_at"])
    for words in (["jobs"], ["status"], ["status", job]):
        printed = lab.cli(*words).stdout
        assert "[bold]mine" in printed and "birch card 0 (simulated)" in printed
    assert "rtx-4090 (simulated)" in lab.cli("nodes").stdout
    lab.cli("cancel", job)
    assert "Cancelled by admin" in lab.cli("logs", "-f", job).stderr


def test_login_saves_the_server_for_later_commands(lab, tmp_path):
    fresh = {"XDG_CONFIG_HOME": str(tmp_path)}
    assert "gpufleet login URL" in lab.cli("jobs", env=fresh, check=False).stderr
    assert "as ann" in lab.cli("login", lab.url, "--token", lab.add_person("ann"), env=fresh).stdout
    assert "Only an admin" in lab.cli("nodes", "add", env=fresh, check=False).stderr


def test_an_inventory_goes_in_and_out_through_the_cli(lab, tmp_path):
    (tmp_path / "lab.csv").write_text("name;gpus;gpu_type;vram_mb\nelm;2;h100;81559\n")
    assert "added" in lab.cli("nodes", "import", tmp_path / "lab.csv").stdout
    (tmp_path / "lab.yaml").write_text(lab.cli("nodes", "export").stdout)
    assert sorted(lab.cli_json("nodes", "import", tmp_path / "lab.yaml")["unchanged"]) == ["birch", "elm"]


def test_help_loads_none_of_the_slow_libraries():
    probe = "import sys, gpufleet.cli.main; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", probe], text=True).split())
    assert "typer" in loaded
    assert loaded.isdisjoint({"pydantic", "httpx2", "yaml", "django", "torch"})


def test_reserve_prints_what_to_set_and_holds_the_card_until_release_or_expiry(lab):
    held = lab.cli("reserve", "--for", "1h")
    assert held.stdout.startswith("# On birch") and "CUDA_VISIBLE_DEVICES=0" in held.stdout
    first = lab.get("/jobs", kind="hold")["items"][0]["id"]
    second = lab.cli_json("reserve", "--for", "1s", "--no-wait")["id"]
    assert "lasts 2h" in lab.cli("extend", first, "1h").stdout
    assert lab.job(second)["state"] == "queued"
    lab.cli("release", first)
    assert [lab.ended(job)["reason"] for job in (first, second)] == ["released", "expired"]


def test_a_failed_job_is_searched_tailed_retried_and_rerun(lab):
    job = lab.run('seq 30; [ "$GPUFLEET_ATTEMPT$FIXED" != 1 ]')["id"]
    assert lab.cli("logs", job, "--grep", "3").stdout.split() == ["3", "13", "23", "30"]
    assert lab.cli("logs", job, "--tail", 2).stdout == "29\n30\n"
    lab.cli("retry", job)
    assert lab.ended(job)["state"] == "succeeded"
    assert lab.cli_json("rerun", job, "env.FIXED=yes", "--wait")["id"] > job


def test_an_admin_sets_a_lab_up_from_the_cli(lab):
    assert "/login/" in lab.cli("users", "add", "cleo", "--max-priority", 70).stdout
    lab.cli("projects", "set", "vision", "--gpus", 2, "--ram", "8GiB")
    assert (
        "Quota: 8 GiB of RAM, 3 jobs"
        in lab.cli("projects", "set", "vision", "--gpus", "none", "--jobs", 3).stdout
    )
    lab.cli("projects", "add", "vision", "cleo", "--role", "admin")
    lab.cli("secrets", "set", "KEY", "--project", "vision", stdin="hunter2\r\n")
    with inbox() as hook:
        lab.cli("notify", "allow", "chat", stdin=hook.url)
        run = ["run", "--project", "vision", "--secret", "KEY", "--notify", "chat", "--wait", "echo ${#KEY}"]
        assert lab.cli(*run).stdout == "7\n"
        assert f"{lab.url}/jobs/" in until(lambda: hook.messages)[0]["message"]
    assert "cleo (admin)" in lab.cli("projects").stdout
    assert "\nvision,False" in lab.cli("usage", "--by", "project", "--csv").stdout
    assert "Made cleo admin" in lab.cli("audit").stdout


def test_the_shell_completes_commands_and_job_ids(lab):
    def completions(line):
        asked = {
            "_GPUFLEET_COMPLETE": "complete_bash",
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
        }
        return lab.cli(env=asked).stdout.split()

    assert completions("gpufleet rese") == ["reserve"]
    assert str(lab.submit("true")) in completions("gpufleet logs ")
