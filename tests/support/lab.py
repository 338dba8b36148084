"""A running fleet of real processes, driven as a user would: through the CLI and the REST API."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import httpx2
import psutil

from gpufleet.connection import Connection
from tests.support import databases
from tests.support.waiting import until

GPUFLEET = Path(sys.executable).with_name("gpufleet")
ENDED = ("succeeded", "failed", "cancelled")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    """A program that can be killed and started again."""

    def __init__(self, argv, env, log):
        self.argv, self.env, self.log = [str(word) for word in argv], env, log
        self.start()

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.argv, env=self.env, cwd=self.log.parent, stdout=log, stderr=log, start_new_session=True
            )

    def kill(self, number=signal.SIGKILL):
        self.popen.send_signal(number)
        return self.popen.wait(30)

    @property
    def output(self):
        return self.log.read_text(errors="replace")


class Lab:
    def __init__(self, folder, *options, worker=False, env=None, program=GPUFLEET, command="up", prefix=()):
        self.folder, self.program, self.home = folder, program, folder / "server"
        folder.mkdir(parents=True, exist_ok=True)
        ours = ("GPUFLEET_", "DJANGO_", "PYTEST_", "PYTHONPATH")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        self.env |= {"XDG_CONFIG_HOME": str(folder / "config"), "XDG_DATA_HOME": str(folder / "data")}
        self.workers = {}
        self.http = self._reached_by = None
        if url := (env or {}).get("GPUFLEET_DATABASE_URL"):
            databases.fill_postgresql(url)
        elif program == GPUFLEET and not self.home.exists():
            self.home.mkdir(mode=0o700)
            (self.home / "gpufleet.sqlite3").write_bytes(databases.empty_sqlite().read_bytes())
        argv = [*prefix, program, command, "--home", self.home, "--port", free_port(), *options]
        self.server = Process(
            argv if worker or command == "server" else [*argv, "--no-worker"],
            self.env | (env or {}),
            folder / "server.log",
        )
        self._wait_for_server(starts=1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Ends all that this lab started. Supervisors and jobs are known by the lab's own folder."""
        for process in (self.server, *self.workers.values()):
            process.kill()
            print(f"--- {process.log.name}\n{process.output}") if "Traceback" in process.output else None
        mark = self.env["XDG_CONFIG_HOME"]
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("XDG_CONFIG_HOME") == mark or any(
                    word.startswith(f"{self.folder}/") and "/launches/" in word for word in process.cmdline()
                ):
                    process.kill()
        self.http.close()

    def _wait_for_server(self, starts):
        def up():
            assert self.server.popen.poll() is None, self.server.output
            return self.server.output.count("gpufleet is up") >= starts

        until(up, "the server")
        self.connection = self._reached_by or Connection.load(self.home / "client.json")
        self.url, self.http = self.connection.url, self.connection.open()

    def reach_by(self, connection):
        """From now on go through a proxy, with the CLI too."""
        self.http.close()
        self.connection = self._reached_by = connection
        self.url, self.http = connection.url, connection.open()
        self.cli("login", connection.url, "--token", connection.token, "--ca-cert", connection.ca_cert)

    def start_server_again(self):
        starts = self.server.output.count("gpufleet is up")
        self.http.close()
        self.server.start()
        self._wait_for_server(starts + 1)

    @property
    def printed_link(self):
        return re.findall(r"Log in .*: (\S+)", self.server.output)[-1]

    def add_worker(self, name, *options, env=None, home=None, prefix=()):
        joining = ["--server", self.url, "--token", self.post("/join-tokens")["token"], "--name", name]
        # Trying the engines takes a second of CPU, and would use the machine's own store of images.
        joining += ["--containers", "off"] * (self.program == GPUFLEET)
        argv = [*prefix, self.program, "worker", "--home", home or self.folder / name, *joining, *options]
        process = self.workers[name] = Process(argv, self.env | (env or {}), self.folder / f"{name}.log")

        def reporting():
            assert process.popen.poll() is None, process.output
            return "Online at" in process.output

        until(reporting, f"the worker {name}")
        return process

    def cli(self, *words, check=True, cwd=None, env=None, stdin=""):
        result = subprocess.run(
            [self.program, *map(str, words)],
            env=self.env | (env or {}),
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            input=stdin,
            timeout=900,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    def cli_json(self, *words):
        return json.loads(self.cli(*words, "--json").stdout)

    def get(self, path, **params):
        return self._checked(self.http.get(path, params=params)).json()

    def post(self, path, **body):
        return self._checked(self.http.post(path, json=body)).json()

    @staticmethod
    def _checked(response: httpx2.Response):
        assert response.is_success, response.text
        return response

    def submit(self, command, **job):
        return self.post("/jobs", command=command, **job)["id"]

    def job(self, job_id):
        return self.get(f"/jobs/{job_id}")

    def node(self, name):
        return self.get(f"/nodes/{name}")

    def log(self, job_id, **params):
        return self._checked(self.http.get(f"/jobs/{job_id}/logs", params=params)).content

    def files(self, job_id, **params):
        """Each artifact's bytes, by its path."""
        listed = self.get(f"/jobs/{job_id}/artifacts", limit=1000, **params)["items"]
        url = f"/jobs/{job_id}/artifacts/{{}}"
        return {
            one["path"]: self.http.get(url.format(quote(one["path"])), params=params).content
            for one in listed
        }

    def launches_on(self, name):
        return list((self.folder / name / "launches").iterdir())

    def events(self, job_id):
        return "\n".join(event["text"] for event in self.get(f"/jobs/{job_id}/events")["items"])

    def wait_for(self, job_id, condition, timeout_s=90):
        return until(
            lambda: condition(job := self.job(job_id)) and job,
            lambda: f"job {job_id}:\n{self.events(job_id)}\n{self.job(job_id)['placement']['summary']}",
            timeout_s,
        )

    def ended(self, job_id, timeout_s=90):
        return self.wait_for(job_id, lambda job: job["state"] in ENDED, timeout_s)

    def printed(self, job_id, pattern, **params):
        """Wait until the job's log matches, and return the match."""
        return until(
            lambda: re.search(pattern, self.log(job_id, **params).decode(errors="replace")),
            lambda: f"{pattern!r} in the log of job {job_id}:\n{self.events(job_id)}\n{self.log(job_id)}",
        )

    def run(self, command, **job):
        """The ended job, with its log as text under `log`."""
        ended = self.ended(self.submit(command, **job))
        return {**ended, "log": self.log(ended["id"]).decode(errors="replace")}

    def add_person(self, name, role="member"):
        """Returns their token, which they make as a person would: through their login link."""
        with httpx2.Client(
            base_url=self.url, headers={"X-Requested-With": "gpufleet"}, trust_env=False
        ) as browser:
            browser.get(self.post("/users", username=name, role=role)["url"])
            return browser.post("/api/v1/tokens", json={"name": "test"}).json()["token"]


def gate(path):
    """A shell command that waits until the test creates `path`."""
    return f"until [ -e {path} ]; do sleep 0.05; done"
