"""A day at a laptop, on a host that takes no inbound connection: embedded, and in production behind nginx."""

import os
import socket
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from gpufleet.client import Client
from tests.support.browser import log_in
from tests.support.programs import program
from tests.support.remote import remote_lab
from tests.support.terminals import Terminal
from tests.support.waiting import until

FULL_SCREEN = """
import curses

def main(screen):
    curses.init_pair(1, curses.COLOR_RED, curses.COLOR_BLACK)
    key = 0
    while key != ord("q"):
        rows, columns = screen.getmaxyx()
        screen.erase()
        said = f"{rows} by {columns}, after {curses.keyname(key).decode()}"
        screen.addstr(rows - 1, 0, said, curses.color_pair(1))
        key = screen.getch()

curses.wrapper(main)
"""
TRAINING = """
import time
from tensorboard.summary import Writer

writer = Writer("runs/a")
for step in range(100_000):
    writer.add_scalar("loss", 1 / (step + 1), step)
    writer.flush()
    time.sleep(0.5)
"""


@pytest.fixture(scope="module", params=["up", "nginx"])
def lab(request, tmp_path_factory):
    cards = ("--simulate", "a100:81920,a100:81920", "--cpus", 8)
    with remote_lab(tmp_path_factory.mktemp("lab"), request.param, *cards) as started:
        yield started


@pytest.fixture(autouse=True)
def nothing_left_running(lab):
    yield
    for job in lab.post("/jobs/cancel", state=["queued", "running"])["job_ids"]:
        lab.ended(job)


def client_of(lab):
    return Client(lab.url, lab.connection.token, ca_cert=lab.connection.ca_cert)


def run_cell(page, code):
    # The kernel starts after the file has loaded, which replaces whatever was typed before.
    expect(page.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]")).to_be_visible()
    expect(page.get_by_role("button", name="Python 3 | Idle")).to_be_visible()
    (cell := page.locator(".jp-Notebook .jp-Cell .cm-content").last).click()
    cell.fill(code)
    expect(cell).to_have_text(code)
    cell.press("Shift+Enter")
    return page.locator(".jp-OutputArea-output").last


def test_a_shell_and_a_notebook_have_their_own_cards_and_outlive_the_server(lab, browser, tmp_path):
    (tmp_path / "full.py").write_text(FULL_SCREEN)
    with Terminal([lab.program, "shell", "--gpus", 1, "--code", tmp_path], lab.env) as shell:
        shell.shows(r"(?s)Submitted job \d+.*birch.*[#$]$")
        shell.type("kept=$CUDA_VISIBLE_DEVICES; python full.py\r")
        shell.shows("24 by 100")
        assert shell.screen.buffer[23][0].fg == "red"
        shell.resize(30, 90)
        shell.shows("30 by 90")
        shell.type("\x1bOA")
        shell.shows("after KEY_UP")

        notebook = lab.cli_json("notebook", "--gpus", 1)
        page = log_in(browser, lab, ignore_https_errors=True)
        page.goto(notebook["service"]["url"])
        page.locator(".jp-LauncherCard[data-category=Notebook]").first.click()
        cell = "import os; x = 41; open('note.txt', 'w').write('hi'); "
        cell += "print('sees', os.environ['CUDA_VISIBLE_DEVICES'])"
        [card] = notebook["attempts"][0]["gpus"]
        expect(run_cell(page, cell)).to_have_text(f"sees {card['index']}")
        page.keyboard.press("Control+s")
        page.get_by_role("button", name="Rename and Save").click()
        expect(page.locator(".jp-mod-dirty")).to_have_count(0)

        lab.server.kill()
        shell.shows("The connection is lost")
        lab.start_server_again()
        shell.shows("Connected again")
        shell.type("qecho kept $kept; sleep 600\r")
        shell.shows(f"^kept {1 - card['index']}$")
        page.reload()
        expect(run_cell(page, "print('then', x + 1)")).to_have_text("then 42")
        page.context.close()

        shell.type("\x03")
        shell.shows(r"\^C")
        shell.type("exit 7\r")
        assert shell.exit_status() == 7
    assert lab.ended(notebook["id"] - 1)["state"] == "succeeded"
    lab.post(f"/jobs/{notebook['id']}/cancel")
    lab.ended(notebook["id"])
    kept = lab.files(notebook["id"])
    assert kept["workdir/note.txt"] == b"hi" and len(kept) == 2
    assert b"x = 41" in kept["workdir/Untitled.ipynb"]


def test_ssh_scp_and_rsync_reach_a_job_by_name_though_nothing_else_does(lab, tmp_path):
    listen = "import socket, time; s = socket.create_server(('', 8123)); print('up'); c = s.accept()[0]"
    job = lab.submit(
        [sys.executable, "-c", f"{listen}; c.sendall(b'hello'); c.close(); time.sleep(600)"], name="My Work"
    )
    lab.printed(job, "up")
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((lab.host_address, 8123), 10)
    (config := tmp_path / "config").write_text(lab.cli("ssh-config").stdout)
    ssh = [program("ssh", "openssh-client"), "-F", str(config)]

    def run(*argv, **options):
        return subprocess.run(argv, env=lab.env, cwd=tmp_path, capture_output=True, timeout=120, **options)

    done = run(*ssh, "my-work.gpufleet", "cat; echo $GPUFLEET_JOB_ID >&2; exit 3", input=b"\0\xff\n")
    assert (done.returncode, done.stdout, done.stderr) == (3, b"\0\xff\n", b"%d\n" % job)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "big").write_bytes(big := os.urandom(5_000_000))
    run(program("rsync", "rsync"), "-a", "-e", " ".join(ssh), "data", f"job-{job}:", check=True)
    run("scp", "-F", config, f"job-{job}:data/big", "back", check=True)
    assert (tmp_path / "back").read_bytes() == big
    # An editor reaches its helper in this way.
    assert run(*ssh, "-W", "127.0.0.1:8123", f"job-{job}", input=b"").stdout == b"hello"
    with Terminal([*ssh, f"job-{job}"], lab.env) as terminal:
        terminal.type("stty size; exit 4\r")
        terminal.shows("^24 100$")
        assert terminal.exit_status() == 4


def test_tensorboard_shows_a_running_jobs_curve_and_the_metrics_of_one_with_no_event_files(lab, browser):
    plain = lab.run('echo \'{"step": 3, "accuracy": 0.5}\' >> $GPUFLEET_METRICS_FILE', name="plain")["id"]
    training = lab.submit([sys.executable, "-c", TRAINING], name="net")
    board = lab.cli_json("tensorboard", plain, training)
    url = board["service"]["url"]

    def steps(run, tag):
        answer = lab.http.get(f"{url}data/plugin/scalars/scalars", params={"run": run, "tag": tag})
        return [step for _, step, _ in answer.json()] if answer.is_success else []

    assert until(lambda: steps(f"{plain} plain/metrics", "accuracy")) == [3]
    first = until(lambda: steps(f"{training} net/runs/a", "loss"))
    later = until(lambda: (now := steps(f"{training} net/runs/a", "loss"))[-1] > first[-1] and now)
    assert later == list(range(len(later)))
    on_the_host = client_of(lab).exec(
        board["id"], 'exec 3<> /dev/tcp/127.0.0.1/$PORT; echo -e "GET / HTTP/1.0\\n" >&3; cat <&3'
    )
    assert b"401" in on_the_host.stdout.splitlines()[0]

    page = log_in(browser, lab, ignore_https_errors=True)
    page.goto(f"{url}#timeseries&tagFilter=loss")
    expect(
        page.locator("scalar-card", has_text=f"{training} net/runs/a").locator("line-chart").first
    ).to_be_visible()
    page.context.close()
