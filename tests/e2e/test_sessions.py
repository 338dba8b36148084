"""Commands, terminals, ports and files of running jobs."""

import hashlib
import os
import re
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from gpufleet.client import Client
from gpufleet.errors import UserError
from tests.e2e.test_hosts import open_folder  # noqa: F401
from tests.support import stalls
from tests.support.browser import log_in
from tests.support.lab import Process
from tests.support.programs import needs_root
from tests.support.terminals import Terminal
from tests.support.waiting import alive, until

ECHO = """
import socket, threading
def echo(peer):
    with peer:
        got = b"".join(iter(lambda: peer.recv(1 << 20), b""))
        peer.sendall(got[::-1])
listener = socket.create_server(("127.0.0.1", 0))
print("port", listener.getsockname()[1])
while True:
    threading.Thread(target=echo, args=[listener.accept()[0]]).start()
"""


@pytest.fixture(scope="module")
def lab(server):
    server.add_worker("birch", "--simulate", "a100:81920", "--cpus", 16)
    return server


@pytest.fixture(scope="module")
def client(lab):
    return Client(lab.url, lab.connection.token)


def running(lab, command="sleep 600", **job):
    job_id = lab.submit(command, **{"resources": {"node": "birch"}} | job)
    return lab.wait_for(job_id, lambda job: job["started_at"])["id"]


def test_exec_passes_bytes_and_the_status_through_as_a_part_of_the_job(lab, client):
    lab.http.put("/secrets/KEY", json={"value": "hunter2"})
    job = running(lab, "pwd; cat /proc/self/cgroup; sleep 600", secrets=["KEY"], env={"A": "b"})
    argv = [lab.program, "exec", str(job), "--", "sh", "-c", 'cat; echo "$KEY $A" > /dev/stderr; exit 5']
    done = subprocess.run(argv, env=lab.env, input=(sent := os.urandom(6_000_000)), capture_output=True)
    assert (done.returncode, done.stdout == sent, done.stderr) == (5, True, b"hunter2 b\n")
    lab.printed(job, "/\n|:/")
    assert client.exec(job, "pwd; cat /proc/self/cgroup").stdout == lab.log(job)
    assert client.exec(job, "kill -9 $$").returncode == 137
    assert client.exec(job, ["head", "-c", "1"], input=sent).stdout == sent[:1]
    with pytest.raises(UserError, match="Could not start 'no-such'"):
        client.exec(job, ["no-such"])
    assert f"Ran `head -c 1` in job {job}, on birch" in [one["text"] for one in lab.get("/audit")["items"]]

    detached = int(client.exec(job, "setsid sleep 600 > /dev/null 2>&1 & echo $!").stdout)
    assert alive(detached)
    lab.post(f"/jobs/{job}/cancel")
    assert lab.ended(job)["state"] == "cancelled" and not alive(detached)
    with pytest.raises(UserError, match=f"Job {job} has ended"):
        client.exec(job, "true")


def test_a_command_whose_client_is_gone_is_hung_up_on(lab):
    command = Process(
        [lab.program, "exec", running(lab), "echo $$; exec sleep 600"], lab.env, lab.folder / "x.log"
    )
    pid = int(until(lambda: command.output))
    command.kill()
    until(lambda: not alive(pid))


def test_a_terminal_outlives_its_client_and_its_worker(lab):
    job = lab.cli_json("shell", "--detach", "--node", "birch")["id"]
    with Terminal([lab.program, "attach", job], lab.env) as first:
        first.type("x=é; echo one$x ~\r")
        first.shows("^oneé /")
        first.type("~.")
        assert first.exit_status() == 0 and f"gpufleet attach {job}" in first.text
    lab.workers["birch"].kill()
    lab.workers["birch"].start()
    until(lambda: lab.workers["birch"].output.count("Online at") == 2)
    with Terminal([lab.program, "attach", job], lab.env) as second:
        second.shows("^oneé /")
        second.type("seq 20000; echo two$x\r")
        second.shows("^20000\ntwoé$")
        lab.post(f"/jobs/{job}/cancel")
        assert second.exit_status() != 0
    assert lab.ended(job)["state"] == "cancelled"


def test_a_shells_command_or_piped_script_shows_its_output_and_a_failure_is_one(lab):
    failed = lab.cli("shell", "--node", "birch", "--", "echo made | tee f; exit 3", check=False)
    job = lab.ended(lab.get("/jobs")["items"][0]["id"])
    assert (failed.returncode, failed.stdout, job["state"], job["exit_code"]) == (3, "made\n", "failed", 3)
    assert lab.files(job["id"]) == {"workdir/f": b"made\n"}
    lab.cli("shell", "--node", "birch", "--", "pyhton", check=False)
    assert lab.ended(job["id"] + 1)["exit_code"] == 127
    assert "42\n" in lab.cli("shell", "--node", "birch", stdin="echo $((6 * 7))\n").stdout


def test_a_shell_keeps_its_jobs_python_and_cards_over_a_bashrc_and_installs_only_for_itself(lab, tmp_path):
    (tmp_path / "python").touch(0o755)
    (tmp_path / ".bashrc").write_text(f"PATH={tmp_path}:$PATH; export CUDA_VISIBLE_DEVICES=7; own=mine; cd /")
    asked = (
        "python -c 'import site; print(site.getsitepackages()[0])'; echo $own:$CUDA_VISIBLE_DEVICES:$PWD\n"
    )
    shown = lab.cli("shell", "--node", "birch", "--gpus", 1, "--env", f"HOME={tmp_path}", stdin=asked).stdout
    assert re.search(r"/launches/\S+/site-packages\s+mine:0:/\S+/work/code", shown), shown


def test_a_program_in_a_terminal_gets_its_jobs_grace(lab):
    saving = "import signal, time; signal.signal(15, lambda *_: (time.sleep(2), open('saved', 'w'), exit()))"
    job = lab.submit(None, kind="shell", resources={"node": "birch"})
    with Terminal([lab.program, "attach", job], lab.env) as terminal:
        terminal.type(f'python -c "{saving}; print(6 * 7); time.sleep(600)"\r')
        terminal.shows("^42$")
        lab.post(f"/jobs/{job}/cancel")
        assert lab.ended(job)["state"] == "cancelled" and lab.files(job) == {"workdir/saved": b""}


def test_a_forward_carries_a_half_close_and_reaches_only_the_jobs_own_ports(lab, client):
    job, other = running(lab, [sys.executable, "-c", ECHO]), running(lab)
    port = int(lab.printed(job, r"port (\d+)\n")[1])
    forward = Process([lab.program, "forward", job, f"0:{port}"], lab.env, lab.folder / "forward.log")
    local = int(until(lambda: forward.output).split()[0].rpartition(":")[2])
    with socket.create_connection(("127.0.0.1", local)) as peer:
        peer.sendall(sent := os.urandom(9_000_000))
        peer.shutdown(socket.SHUT_WR)
        assert b"".join(iter(lambda: peer.recv(1 << 20), b"")) == sent[::-1]
    for asked_of, not_its_own in ((other, port), (job, int(lab.url.rpartition(":")[2]))):
        with pytest.raises(UserError, match=f"Nothing of the job listens on port {not_its_own}"):
            client.forward(asked_of, not_its_own).__enter__()
    lab.post(f"/jobs/{job}/cancel")
    assert forward.popen.wait(90) == 1 and "has ended" in forward.output


def test_a_running_jobs_files_are_listed_and_fetched_as_its_artifacts_will_be(lab, client, tmp_path):
    script = "head -c 3000000 /dev/urandom > 'a b#.bin'; echo no > skipped; ln -s /etc/passwd out.bin"
    job = running(lab, f"{script}; echo 1 > $GPUFLEET_OUTPUT_DIR/r; echo done; sleep 600", outputs=["*.bin"])
    lab.printed(job, "done")
    assert [one["path"] for one in lab.cli_json("files", job)] == ["r", "workdir/a b#.bin"]
    lab.cli("download", job, "workdir", "--out", tmp_path)
    fetched = (tmp_path / "workdir" / "a b#.bin").read_bytes()
    assert b"".join(client.read_live_file(job, "workdir/a b#.bin", 2_999_990)) == fetched[-10:]
    assert lab.get(f"/jobs/{job}/live-files", limit=1, cursor=1)["items"][0]["size_bytes"] == 3_000_000
    for path in ("workdir/out.bin", "workdir/skipped", "%2e%2e/%2e%2e/order.json", "%00"):
        assert lab.http.get(f"/jobs/{job}/live-files/{path}").status_code == 404
    lab.post(f"/jobs/{job}/cancel")
    lab.ended(job)
    assert lab.get(f"/jobs/{job}/artifacts")["items"][-1]["sha256"] == hashlib.sha256(fetched).hexdigest()


def test_a_session_runs_as_the_jobs_account_and_is_cut_with_its_token_or_person(lab, open_folder):  # noqa: F811
    needs_root("run jobs as another account")
    lab.add_worker("shared", "--run-as", "nobody", home=open_folder / "worker")
    for name, revoke in {
        "ann": lambda ann: ann.request(
            "DELETE", f"/tokens/{ann.request('GET', '/tokens').json()['items'][0]['id']}"
        ),
        "bob": lambda _: lab.http.patch("/users/bob", json={"active": False}).raise_for_status(),
    }.items():
        theirs = Client(lab.url, token := lab.add_person(name))
        job = theirs.submit({"kind": "shell"}).id
        with Terminal([lab.program, "attach", job], lab.env | {"GPUFLEET_TOKEN": token}) as terminal:
            way_in = f"{open_folder}/worker/launches/$GPUFLEET_LAUNCH_ID/sessions.socket"
            terminal.type(f"clear; test -S {way_in} -a ! -w {way_in} && id -un > /dev/tty\r")
            terminal.shows("^nobody$")
            assert theirs.exec(job, "id -un > /dev/stdout").stdout == b"nobody\n"
            revoke(theirs)
            assert terminal.exit_status() == 1 and "Your access has ended" in terminal.text
        lab.post(f"/jobs/{job}/cancel")
        lab.ended(job)
    lab.workers["shared"].kill()


def test_readers_that_have_stopped_hold_up_only_themselves(lab, client):
    job = running(lab)
    with stalls.stalled_commands(lab.connection, job, 10):
        assert client.exec(job, "echo through").stdout == b"through\n"
        assert lab.run("true", resources={"node": "birch"})["state"] == "succeeded"


def test_the_pages_start_a_shell_whose_terminal_and_files_are_there(lab, browser):
    page = log_in(browser, lab)
    page.goto("/jobs")
    page.get_by_role("button", name="Start a shell").dblclick()
    expect(page.locator("#shell-status")).to_contain_text("Connected")
    assert len(lab.get("/jobs", kind="shell", state=["queued", "running"], owner="admin")["items"]) == 1
    page.locator("#shell-screen .terminal").click()
    page.keyboard.type("printf '<b id=%s>\\e[31mred\\e[0m\\n' x | tee f; x=7\n")
    expect(page.locator("#shell-screen span", has_text="red").last).to_have_css("color", "rgb(204, 0, 0)")
    page.reload()
    expect(page.locator("#shell-screen")).to_contain_text("<b id=x>red")
    page.get_by_text("Files so far").click()
    expect(page.locator("#live-files li")).to_contain_text("workdir/f")
    page.locator("#shell-screen .terminal").click()
    page.keyboard.type("exit $x\n")
    expect(page.locator("#shell-status")).to_have_text("Its shell has exited with 7.")
    expect(page.locator("h1 .state")).to_have_text("Succeeded")
    assert page.problems == []
