"""Setting up and running a host."""

import json
import os
import pwd
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.lab import gate
from tests.support.nvml import MISMATCH
from tests.support.programs import needs_root, program
from tests.support.waiting import until


def test_env_as_a_job_shows_the_promised_variables_and_no_secret(new_lab):
    lab = new_lab(worker=True, env={"HF_HOME": "/models", "GPUFLEET_TOKEN": "gft_of_the_shell"})
    joined = lab.add_worker("birch")
    credentials = [json.loads(path.read_text())["token"] for path in lab.folder.rglob("credential.json")]
    secrets = [*credentials, lab.connection.token, (lab.home / "secret_key").read_text(), "gft_", "gfj_"]
    assert len(credentials) == 2 and "gfj_" in " ".join(joined.argv)
    for node in lab.get("/nodes")["items"]:
        log = lab.run(["env"], resources={"node": node["name"]}, env={"SEED": 1})["log"]
        assert [secret for secret in secrets if secret in log] == []
        env = dict(line.split("=", 1) for line in log.splitlines() if "=" in line)
        ours = ("JOB_ID", "ATTEMPT", "OUTPUT_DIR", "CHECKPOINT_DIR", "METRICS_FILE", "LAUNCH_ID")
        assert {name for name in env if name.startswith("GPUFLEET_")} == {f"GPUFLEET_{n}" for n in ours}
        assert (env["SEED"], env["NNODES"], env["PET_NPROC_PER_NODE"]) == ("1", "1", "1")
        assert node["name"] == "birch" or env["HF_HOME"] == "/models"


def test_a_copy_of_a_workers_home_is_refused_and_the_first_carries_on(server):
    server.add_worker("original")
    shutil.copytree(server.folder / "original", server.folder / "clone")
    refused = server.cli("worker", "--home", server.folder / "clone", check=False)
    assert refused.returncode == 78
    assert "this home is a copy" in refused.stderr
    assert server.run("true", resources={"node": "original"})["state"] == "succeeded"


def test_a_revoked_worker_stops_and_may_enrol_again(server):
    worker = server.add_worker("shut-out")
    server.cli("nodes", "revoke", "shut-out")
    assert worker.popen.wait(60) == 78
    assert "it was revoked" in worker.output
    worker.log.unlink()
    server.add_worker("shut-out")
    assert server.node("shut-out")["state"] == "online"


@pytest.fixture
def open_folder():
    """One that other accounts may enter, which pytest's own are not."""
    folder = Path(tempfile.mkdtemp(prefix="gpufleet-test-"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


def test_jobs_run_as_their_persons_account_and_cant_read_the_credential(server, open_folder):
    needs_root("run jobs as another account")
    home = open_folder / "worker"
    server.add_worker("shared", "--run-as", "nobody", "--user-map", "ann=daemon", home=home)
    script = f'id -u; cat {home}/credential.json; echo kept > "$GPUFLEET_OUTPUT_DIR/result"'
    for token, account in ((server.add_person("ann"), "daemon"), (server.add_person("bob"), "nobody")):
        env = {"GPUFLEET_TOKEN": token}
        printed = server.cli("run", "--node", "shared", "--wait", "--", script, env=env).stdout
        assert printed.splitlines()[0] == str(pwd.getpwnam(account).pw_uid)
        assert "Permission denied" in printed and "gfn_" not in printed
    job = server.get("/jobs")["items"][0]["id"]
    assert server.http.get(f"/jobs/{job}/artifacts/result").text == "kept\n"


def test_a_full_disk_cordons_the_node_and_stops_nothing(server, open_folder, tmp_path):
    needs_root("mount a small disk")
    mount = [program("mount", "mount"), "-t", "tmpfs", "-o", "size=220m", "small", open_folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("the kernel lets this process mount no tmpfs")
    try:
        worker = server.add_worker("small", "--cpus", 2, home=open_folder / "worker")
        job = server.submit(
            f"echo before; {gate(tmp_path / 'go')}; echo after; exit 3", resources={"node": "small"}
        )
        wordy = server.submit(f"echo before; {gate(tmp_path / 'go')}; seq 50000", resources={"node": "small"})
        server.printed(job, "before")
        server.printed(wordy, "before")
        subprocess.run(f"cat /dev/zero > {open_folder}/filler", shell=True, capture_output=True)
        assert "disk is full" in until(lambda: server.node("small")["reason"])
        assert server.node("small")["state"] == "cordoned"
        (tmp_path / "go").touch()
        assert (server.ended(job)["exit_code"], server.log(job)) == (3, b"before\nafter\n")
        assert server.job(wordy)["state"] == "running"
        (open_folder / "filler").unlink()
        assert server.ended(wordy)["state"] == "succeeded"
        assert server.log(wordy).split() == [b"before", *(b"%d" % n for n in range(1, 50001))]
        until(lambda: server.node("small")["state"] == "online")
        worker.kill()
    finally:
        subprocess.run(["umount", "--lazy", open_folder], check=True)


@pytest.mark.parametrize(("ram_wait", "reason"), [("requeue", "handed_back"), ("warn", "completed")])
def test_ram_that_is_short_at_launch_hands_the_job_back_unless_it_says_warn(server, ram_wait, reason):
    """The host's memory is really taken, between the placement and the launch."""
    name = f"tight-{ram_wait}"
    worker = server.add_worker(name, "--memory-wait", "0.3s")
    worker.kill()
    wanted_mb = server.node(name)["ram_available_mb"] - 64
    job = server.submit("true", resources={"node": name, "ram": f"{wanted_mb}MiB"}, ram_wait=ram_wait)
    server.wait_for(job, lambda job: job["attempts"])
    taken = []
    while psutil.virtual_memory().available // 2**20 > wanted_mb - 1500:
        taken.append(b"x" * 2**28)
    worker.start()
    attempt = server.wait_for(job, lambda job: job["attempts"][0]["reason"])["attempts"][0]
    server.post(f"/jobs/{job}/cancel")
    assert attempt["reason"] == reason
    assert "Waiting for memory" in server.events(job)
    assert ("Warning: started" in server.events(job)) == (ram_wait == "warn")


def test_the_worker_writes_a_unit_under_which_jobs_survive_its_restart(server, tmp_path):
    command = server.cli("nodes", "add", "--installed").stdout.split()[1:]
    server.cli(*command, "--name", "boxed", "--home", tmp_path / "my home", "--write-unit", tmp_path)
    unit = (tmp_path / "gpufleet-worker.service").read_text()
    assert "KillMode=process" in unit and f'"--home" "{tmp_path}/my home"' in unit
    assert "gfj_" not in unit and "LimitNOFILE=65536" in unit and "LimitMEMLOCK=infinity" in unit
    assert server.node("boxed")["enrolled"]


def test_doctor_passes_a_sound_host_and_says_how_to_fix_a_broken_one(server, driver):
    checks = {check["name"]: check["status"] for check in server.cli_json("doctor")}
    assert {"driver", "torch", "disk", "clock", "connection"} <= set(checks)
    assert [checks[name] for name in ("torch", "clock", "connection")] == ["ok"] * 3

    driver.show(init=MISMATCH)
    broken = server.cli("doctor", "--json", check=False, env=driver.env | {"GPUFLEET_TOKEN": "gft_wrong"})
    failed = {check["name"]: check["fix"] for check in json.loads(broken.stdout) if check["status"] == "fail"}
    assert broken.returncode == 1
    assert set(failed) == {"driver", "connection"} and all(failed.values())


def test_the_home_is_private(server):
    assert [os.stat(path).st_mode & 0o777 for path in (server.home, server.home / "client.json")] == [
        0o700,
        0o600,
    ]
