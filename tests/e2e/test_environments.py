"""Projects as people keep them: with uv's lock and sources, an environment.yml, or lines to run first."""

import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from gpufleet import Client
from tests.support.programs import program
from tests.support.wheels import write_conda_channel, write_wheel

PROJECT = """
[project]
name = "study"
version = "0.3"
dependencies = ["labkit"]
[project.scripts]
study-train = "study.cli:main"
[tool.uv]
no-index = true
"""
CLI = """
import importlib.metadata, gpufleet, labkit
def main():
    gpufleet.report(done=1)
    print(labkit.NAME, importlib.metadata.version("study"), "{}")
"""


@pytest.fixture(scope="module")
def lab(server, tmp_path_factory):
    caches = tmp_path_factory.mktemp("caches")
    env = {"UV_CACHE_DIR": caches / "uv", "MAMBA_ROOT_PREFIX": caches / "mamba", "HOME": caches}
    server.add_worker(
        "birch", env={name: str(path) for name, path in env.items()} | {"UV_PYTHON_DOWNLOADS": "never"}
    )
    return server


@pytest.fixture
def run(lab, tmp_path):
    def run(command, **job):
        with Client(lab.url, lab.connection.token) as client:
            ended = client.wait(client.submit({"command": command, "code": str(tmp_path), **job}).id, 200)
            return ended, client.log(ended.id).decode() or client.log(ended.id, setup=True).decode()

    return run


def write_project(folder, more):
    (folder / "src/study").mkdir(parents=True)
    (folder / "src/study/cli.py").write_text(CLI.format("first"))
    (folder / "pyproject.toml").write_text(PROJECT + more)


def test_a_lock_file_gives_its_versions_and_the_projects_command_runs_its_newest_code(lab, run, tmp_path):
    write_project(tmp_path, 'find-links = ["wheels"]\n')
    write_wheel(tmp_path / "wheels", "1", "NAME = 'locked'")
    subprocess.run(
        [find_uv_bin(), "lock", "--quiet", "--no-cache", "--python", sys.executable], cwd=tmp_path, check=True
    )
    write_wheel(tmp_path / "wheels", "2", "NAME = 'newest'")
    job, log = run("study-train", environment="uv.lock")
    assert (log, job.metrics) == ("locked 0.3 first\n", {"done": 1})
    (tmp_path / "src/study/cli.py").write_text(CLI.format("edited"))
    job, log = run("uv run study-train", environment="pyproject.toml")
    assert log == "locked 0.3 edited\n" and "has built already" in lab.events(job.id)
    assert "Its uv.lock is not used" in lab.events(run("true")[0].id)
    (tmp_path / "pyproject.toml").write_text(
        PROJECT.replace('"labkit"', '"labkit>1"') + 'find-links = ["wheels"]\n'
    )
    job, _ = run("study-train", environment="uv.lock")
    assert job.reason == "setup_failed" and "uv.lock" in job.detail


def test_a_named_source_and_python_are_used_or_the_job_says_why_not(run, tmp_path):
    write_project(tmp_path, '[tool.uv.sources]\nlabkit = { path = "vendor/labkit-1-py3-none-any.whl" }\n')
    write_wheel(tmp_path / "vendor", text="NAME = 'vendored'")
    show = "import platform; print(platform.python_version())"
    version = subprocess.check_output(
        [shutil.which("python3", path="/usr/bin") or sys.executable, "-c", show], text=True
    )
    (tmp_path / ".python-version").write_text(version)
    assert (
        run(f"study-train; python -c '{show}'", environment="pyproject.toml")[1]
        == f"vendored 0.3 first\n{version}"
    )
    (tmp_path / ".python-version").write_text("3.99\n")
    assert "3.99" in run("study-train", environment="pyproject.toml")[0].detail


def test_an_environment_file_is_built_once_however_it_was_saved(lab, run, tmp_path, tmp_path_factory):
    program("micromamba", "micromamba, from conda-forge")
    channel = write_conda_channel(tmp_path_factory.mktemp("channel"))
    text = (
        f"name: mine\nchannels: ['{channel}', nodefaults]\ndependencies: [labtool]\nvariables: {{SEED: 7}}\n"
    )
    for encoding, said in (("utf-8", "Built environment"), ("utf-16", "has built already")):
        (tmp_path / "environment.yml").write_text(text, encoding=encoding, newline="\r\n")
        job, log = run('labtool; echo "$SEED"', environment="environment.yml")
        assert log == "labtool\n7\n" and said in lab.events(job.id)


def test_setup_lines_install_and_export_for_their_own_job_alone(lab, run, tmp_path):
    wheel = write_wheel(tmp_path).name
    lines = [
        f"pip install --quiet --no-index ./{wheel}",
        "export SEED=7 CUDA_VISIBLE_DEVICES=3",
        "echo 1 > made",
    ]
    show = "python -c 'import labkit, pytest; print(labkit.NAME)'; echo $SEED [$CUDA_VISIBLE_DEVICES]"
    job, log = run(show, setup=lines)
    assert (log, lab.files(job.id)) == ("labkit\n7 []\n", {"workdir/made": b"1\n"})
    assert "No module named 'labkit'" in run(show)[1]
    job, _ = run("true", setup=["echo no data here; false", "echo never"])
    assert job.reason == "setup_failed" and job.detail.endswith("no data here")


def test_report_imports_in_an_environment_that_lacks_gpufleet_and_hides_nothing_there(run, tmp_path_factory):
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", venv := tmp_path_factory.mktemp("venv")], check=True
    )
    [packages] = venv.glob("lib/*/site-packages")
    (packages / "sitecustomize.py").write_text("print('its own')")
    job, log = run(f". {venv}/bin/activate; python -c 'import gpufleet; gpufleet.report(loss=2)'")
    assert (log, job.metrics) == ("its own\n", {"loss": 2})
    assert run("python -c 'import gpufleet; print(gpufleet.Client.__name__)'")[1] == "Client\n"


def test_an_extra_that_a_job_asks_uv_for_is_installed_for_that_job_alone(run, tmp_path):
    project = '[project]\nname = "study"\nversion = "0"\n[project.optional-dependencies]\nmore = ["labkit"]\n'
    (tmp_path / "pyproject.toml").write_text(
        project + '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n'
    )
    write_wheel(tmp_path / "wheels")
    show = "python -c 'import labkit'"
    for command, setup, state in (
        (f"uv run --extra more {show}", None, "succeeded"),
        (show, "uv sync --extra more", "succeeded"),
        (show, None, "failed"),
    ):
        assert run(command, setup=setup, environment="pyproject.toml")[0].state == state
