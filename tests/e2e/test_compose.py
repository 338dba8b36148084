"""docker/, without an engine: the compose file is valid, and its commands work natively."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import yaml

from tests.support import netns, services
from tests.support.lab import GPUFLEET, Process
from tests.support.programs import needs_root, program
from tests.support.waiting import until

DOCKER = Path(__file__).parents[2] / "docker"
GIVEN = {
    "GPUFLEET_PUBLIC_URL": "https://fleet.example.org",
    "POSTGRES_PASSWORD": "a1",
    "REDIS_PASSWORD": "b2",
}


def config(folder, **env):
    (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in env.items()))
    argv = [
        program("docker-compose", "docker-compose"),
        "--env-file",
        folder / ".env",
        "--profile",
        "worker",
        "config",
    ]
    return subprocess.run(argv, cwd=DOCKER, env={"PATH": "/usr/bin"}, capture_output=True, text=True)


@pytest.mark.parametrize("left_out", GIVEN)
def test_no_secret_has_a_default(left_out, tmp_path):
    result = config(tmp_path, **{name: value for name, value in GIVEN.items() if name != left_out})
    assert result.returncode and "set it in .env" in result.stderr


def test_the_services_commands_and_health_checks_work(tmp_path):
    needs_root("make a network namespace, where the fixed ports are free")
    # The namespace is entered by a thread, which ends with the test.
    with netns.Network(1) as network, ThreadPoolExecutor() as thread:
        thread.submit(run_natively, network.namespaces[0], tmp_path).result()


def run_natively(namespace, folder):
    netns.enter(namespace)
    images = dict(re.findall(r"^(CMD|ENTRYPOINT) (.*)", (DOCKER / "Dockerfile").read_text(), re.MULTILINE))
    base = {
        "PATH": f"{GPUFLEET.parent}:/usr/bin",
        "HOME": str(folder),
        "GPUFLEET_HOME": str(folder / "server"),
    }
    started = []

    def here(text):
        text = re.sub(r"gpufleet:a1@postgres/gpufleet", database.url.removeprefix("postgresql://"), str(text))
        return text.replace("@redis", "@127.0.0.1").replace("/data", str(folder)).replace("$$", "$")

    def start(name, argv=(), **given):
        service = yaml.safe_load(config(folder, **GIVEN, **given).stdout)["services"][name]
        env = base | {key: here(value) for key, value in service.get("environment", {}).items()}
        kind, *words = map(here, service["healthcheck"]["test"])

        def is_healthy():
            check = words if kind == "CMD" else ["sh", "-c", *words]
            return subprocess.run(check, env=env, capture_output=True).returncode == 0

        assert not is_healthy()
        started.append(Process(map(here, [*argv, *service.get("command", ())]), env, folder / f"{name}.log"))
        until(is_healthy, lambda: started[-1].output)

    def cli(*words):
        return subprocess.check_output([GPUFLEET, *words], env=base, text=True, timeout=90)

    with services.postgresql() as database:
        try:
            start("redis")
            start("server", json.loads(images["CMD"]))
            assert cli("open").startswith("https://fleet.example.org/")
            *_, url, _, token = cli("nodes", "add").split()
            assert url == "https://fleet.example.org"
            # The account for jobs is made in the image.
            start("worker", [*json.loads(images["ENTRYPOINT"]), "--run-as", "none"], JOIN_TOKEN=token)
            assert cli("run", "--wait", "--", "echo", "hello") == "hello\n"
        finally:
            for process in started:
                process.kill()
