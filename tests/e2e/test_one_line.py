"""Adding a host with the printed command, and upgrading it, behind the shipped nginx file."""

import contextlib
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from gpufleet.connection import Connection
from tests.support import wheelhouse
from tests.support.lab import Lab, Process, gate
from tests.support.nvml import card
from tests.support.programs import needs_root
from tests.support.remote import nginx
from tests.support.waiting import until

# An address of its own, as the shipped file takes port 443.
ADDRESS = "127.0.0.18"


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    needs_root("listen on port 443")
    folder = tmp_path_factory.mktemp("lab")
    env = {"GPUFLEET_PUBLIC_URL": f"https://{ADDRESS}", "GPUFLEET_NODE_CA_CERT": str(folder / "cert.pem")}
    with Lab(folder, env=env) as lab, nginx(folder, ADDRESS, lab.url.rpartition(":")[2]) as certificate:
        through = Connection(f"https://{ADDRESS}", lab.connection.token, str(certificate))
        with through.open() as http:
            until(lambda: answers(http), "nginx")
        # A Python with no pip and no package at all.
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
        yield lab


def answers(http):
    with contextlib.suppress(Exception):
        return http.get("/me").is_success
    return False


def paste(lab, line, *options, env=None):
    env = lab.env | {"PATH": f"{lab.folder}/bare/bin", "UV_COMPILE_BYTECODE": "0"} | (env or {})
    line = f"{line} {shlex.join(map(str, options))}"
    return subprocess.run(["/bin/sh", "-c", line], env=env, cwd="/", capture_output=True, text=True)


def torch_in(home):
    return next(home.glob("install/current/lib/*/site-packages/torch-*")).name.removesuffix(".dist-info")


def test_a_host_is_added_in_one_line_and_its_job_outlives_a_failed_upgrade_and_a_good_one(
    lab, driver, tmp_path
):
    home, wheels = lab.folder / "oak", wheelhouse.fill(tmp_path / "wheels", ["cpu", "cu126", "cu130"])
    driver.show(card("Tesla V100-SXM2-32GB", capability="7.0"))
    options = ["--home", home, "--name", "oak", "--run-as", "none", "--wheels", wheels, "--no-notebook"]
    options += ["--containers", "off"]
    pasted = paste(
        lab, lab.cli("nodes", "add").stdout.strip(), *options, "--write-unit", tmp_path, env=driver.env
    )
    assert pasted.returncode == 0, pasted.stderr
    assert torch_in(home) == "torch-2.13.0+cu126"

    unit = (tmp_path / "gpufleet-worker.service").read_text()
    command = shlex.split(next(line for line in unit.splitlines() if line.startswith("ExecStart="))[10:])
    worker = lab.workers["oak"] = Process(command, lab.env, lab.folder / "oak.log")
    node = until(lambda: (node := lab.node("oak"))["state"] == "online" and node, lambda: worker.output)
    assert (node["takes_upgrades"], node["outdated"]) == (True, False)
    first = (home / "install/current").resolve()
    late_import = "python -c 'import worker.longpoll as late; print(late.__file__)'"
    job = lab.submit(f"echo started; {gate(tmp_path / 'go')}; {late_import}")
    lab.printed(job, "started")

    def upgrade():
        lab.post("/node-actions/upgrade", nodes=["oak"], reinstall=True)
        return until(
            lambda: (now := lab.node("oak")["upgrade"])["state"] in ("failed", "succeeded") and now,
            lambda: worker.output,
        )

    next(wheels.glob("tzlocal-*")).unlink()
    broken = wheelhouse.write_wheel(wheels, "tzlocal", "5.99", {"tzlocal.py": "raise OSError('planted')"})
    assert upgrade() == {"state": "failed", "detail": "The new worker did not start: OSError: planted"}
    assert (home / "install/current").resolve() == first

    broken.unlink()
    wheelhouse.write_wheel(wheels, "tzlocal", "5.98")
    by_hand = wheelhouse.write_wheel(tmp_path, "labkit", "1", {"labkit.py": ""})
    subprocess.run(
        [home / "install/uv", "pip", "install", "--no-cache", "--python", first, by_hand], check=True
    )
    assert upgrade()["state"] == "succeeded"
    second = (home / "install/current").resolve()
    # Its driver is gone now, and the build follows.
    assert torch_in(home) == "torch-2.13.0+cpu"
    assert lab.run("python -c 'import labkit; print(labkit.__file__)'")["log"].startswith(str(second))

    (tmp_path / "go").touch()
    ended = lab.ended(job)
    assert (ended["state"], len(ended["attempts"]), worker.popen.poll()) == ("succeeded", 1, None)
    assert Path(lab.log(job).decode().split()[1]).is_relative_to(first)


def test_the_command_runs_no_other_script_and_fetches_nothing_without_a_token(lab, tmp_path):
    joining = lab.post("/join-tokens")
    home = ["--home", tmp_path / "home"]
    swapped = paste(lab, joining["command"].replace(joining["script_sha256"], "0" * 64), *home)
    assert (swapped.returncode, "Not the expected installer" in swapped.stderr) == (1, True)
    unknown = paste(lab, joining["command"].replace(joining["token"], "gfj_0"), *home)
    assert (unknown.returncode, "join token is unknown" in unknown.stderr) == (1, True)
    assert not (tmp_path / "home").exists()
