"""Backup and restore, and moving between the embedded database and PostgreSQL."""

import contextlib
import json
import zipfile

import pytest

from tests.support import services
from tests.support.contents import everything
from tests.support.lab import Lab, gate
from tests.support.waiting import until


@pytest.fixture(scope="module")
def backup(server):
    server.add_worker("birch")
    server.run('echo hello | tee "$GPUFLEET_OUTPUT_DIR/result"')
    server.cli("backup", server.folder / "backup.zip", "--home", server.home)
    return server.folder / "backup.zip"


def test_a_fleet_moves_to_postgresql_and_back_while_a_job_runs(tmp_path):
    with services.stack() as stack, Lab(tmp_path / "first", env={"GPUFLEET_SYNC_INTERVAL": "0.3s"}) as first:
        worker = first.add_worker("birch", "--simulate", "a100:81920")
        first.add_person("ann")
        first.http.put("/secrets/KEY", json={"value": "open sesame"})
        first.run('echo "{\\"loss\\": 1e-9}" > "$GPUFLEET_METRICS_FILE"; echo ✓ > "$GPUFLEET_OUTPUT_DIR/a b"')
        first.run('echo 7 > "$GPUFLEET_CHECKPOINT_DIR/step"; exit 1', name="ünï 'code'")
        running = first.submit(f"echo before; {gate(tmp_path / 'go')}; echo after", resources={"gpus": 1})
        first.printed(running, "before")
        worker.kill()
        before, port = everything(first), first.url.rpartition(":")[2]
        first.cli("backup", tmp_path / "1.zip", "--home", first.home)
        first.server.kill()
        assert (tmp_path / "1.zip").stat().st_mode & 0o077 == 0

        first.cli("restore", tmp_path / "1.zip", "--home", tmp_path / "second" / "server", env=stack.env)
        with Lab(tmp_path / "second", "--port", port, env=stack.env, command="server") as second:
            assert second.connection.token == first.connection.token
            assert everything(second) == before
            worker.start()
            (tmp_path / "go").touch()
            assert len(second.ended(running)["attempts"]) == 1 and second.log(running) == b"before\nafter\n"
            new = second.run('[ "$KEY" = "open sesame" ]', secrets=["KEY"])
            assert (new["id"], new["state"]) == (running + 1, "succeeded")
            before = everything(second)
            second.cli("backup", tmp_path / "2.zip", "--home", second.home, env=stack.env)
            refused = second.cli(
                "restore", tmp_path / "2.zip", "--home", tmp_path / "new", env=stack.env, check=False
            )
            assert "The database is not empty" in refused.stderr

        first.cli("restore", tmp_path / "2.zip", "--home", tmp_path / "third" / "server")
        with Lab(tmp_path / "third") as third:
            assert everything(third) == before


def test_a_restore_can_pause_the_jobs_that_may_have_run_since(server, backup, tmp_path):
    waiting = server.submit("true", resources={"gpus": 1}, wait_for_hardware=True)
    server.cli("backup", tmp_path / "b.zip", "--home", server.home)
    server.cli("restore", tmp_path / "b.zip", "--home", tmp_path / "lab" / "server", "--pause-queue")
    with Lab(tmp_path / "lab") as lab:
        until(lambda: "paused" in lab.job(waiting)["placement"]["summary"])


def test_a_backup_invents_no_vault_key_for_a_server_that_was_given_one(tmp_path):
    with Lab(tmp_path / "lab", env={"GPUFLEET_VAULT_KEY": "a long random text"}) as lab:
        lab.cli("backup", tmp_path / "b.zip", "--home", lab.home)
        restored = lab.cli("restore", tmp_path / "b.zip", "--home", tmp_path / "new")
    assert "need the GPUFLEET_VAULT_KEY" in restored.stdout


def test_a_backup_overwrites_nothing_and_a_restore_spares_a_running_server(server, backup):
    assert "exists already" in server.cli("backup", backup, "--home", server.home, check=False).stderr
    assert "another --home" in server.cli("restore", backup, "--home", server.home, check=False).stderr


def test_a_damaged_or_later_backup_is_refused_and_the_home_then_takes_a_whole_one(server, backup, tmp_path):
    def restore(file):
        return server.cli("restore", file, "--home", tmp_path / "home", check=False)

    def changed(name, change):
        with zipfile.ZipFile(backup) as old, zipfile.ZipFile(tmp_path / "changed.zip", "w") as new:
            for entry in old.namelist():
                if (data := change(old.read(entry)) if name in entry else old.read(entry)) is not None:
                    new.writestr(entry, data)
        return tmp_path / "changed.zip"

    def from_later(data):
        return json.dumps(json.loads(data) | {"migrations": [["jobs", "9999_later"]]})

    (tmp_path / "cut.zip").write_bytes(backup.read_bytes()[:-200])
    assert "is not a whole backup" in restore(tmp_path / "cut.zip").stderr
    assert "is not a whole backup" in restore(changed("files/blobs", lambda _: None)).stderr
    assert "is not a whole backup" in restore(changed("jobs_attempt.jsonl", lambda _: b"")).stderr
    assert "Upgrade gpufleet" in restore(changed("manifest.json", from_later)).stderr
    assert "jobs: 1," in restore(backup).stdout


@pytest.mark.parametrize("command", ["up", "server"])
def test_after_a_paused_restore_nothing_runs_again_and_no_id_is_given_out_twice(tmp_path, command):
    with contextlib.ExitStack() as exits, Lab(tmp_path / "first") as first:
        worker = first.add_worker("birch")
        job = first.submit(f"echo ran >> {tmp_path / 'runs'}; echo on; {gate(tmp_path / 'go')}", retries=2)
        first.printed(job, "on")
        worker.kill()
        unclaimed = first.submit(f"echo ran >> {tmp_path / 'runs'}")
        first.wait_for(unclaimed, lambda job: job["attempts"])
        first.cli("backup", tmp_path / "1.zip", "--home", first.home)
        worker.start()
        (tmp_path / "go").touch()
        assert {first.ended(one)["state"] for one in (job, unclaimed)} == {"succeeded"}
        later = first.run("true")["id"]
        until(lambda: not first.launches_on("birch"))
        first.server.kill()

        env = exits.enter_context(services.stack()).env if command == "server" else {}
        first.cli(
            "restore", tmp_path / "1.zip", "--home", tmp_path / "second" / "server", "--pause-queue", env=env
        )
        with Lab(
            tmp_path / "second", "--port", first.url.rpartition(":")[2], env=env, command=command
        ) as second:
            for one in (job, unclaimed):
                second.wait_for(one, lambda job: job["state"] == "queued" and job["paused"])
            assert second.run("true")["id"] > later and (tmp_path / "runs").read_text() == "ran\nran\n"
