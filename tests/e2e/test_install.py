"""gpufleet as users install it: outside the checkout, from a wheel, a git URL or an editable clone."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx2
import pytest

from tests.support.programs import program
from tests.support.tiny import save_tiny_model

CHECKOUT = Path(__file__).parents[2]
LIBRARIES = str(Path(httpx2.__file__).parents[1])
OUR_PACKAGES = ("fleet", "scheduler", "trainer", "worker")


def run(*argv, **options):
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(venv, *words):
    return run(sys.executable, "-m", "pip", "--python", venv / "bin" / "python", *words)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """A wheel and a repository of the files as they are now, committed or not."""
    folder, git = tmp_path_factory.mktemp("sources"), program("git", "git")
    junk = shutil.ignore_patterns(".*", "__pycache__", "tests", "dist")
    shutil.copytree(CHECKOUT, folder / "repo", ignore=junk)
    author = ["-c", "user.name=test", "-c", "user.email=test@lab.example"]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", "all"]):
        run(git, *words, cwd=folder / "repo")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, folder / "repo")
    wheel, repo = next(folder.glob("*.whl")), folder / "repo"
    return {"wheel": wheel.as_uri(), "git": f"git+{repo.as_uri()}", "editable": repo}


@pytest.fixture
def venv(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    return tmp_path / "venv"


def test_the_base_install_is_a_client_without_django_or_torch(sources, venv):
    pip(venv, "install", "--no-compile", sources["wheel"])
    installed = {package["name"].lower() for package in json.loads(pip(venv, "list", "--format", "json"))}
    assert "typer" in installed and installed.isdisjoint({"django", "torch", "celery", "numpy"})
    assert "submit" in run(venv / "bin" / "gpufleet", "--help")
    refused = subprocess.run([venv / "bin" / "gpufleet", "up"], capture_output=True, text=True)
    assert 'pip install ".[all]"' in refused.stderr


@pytest.mark.parametrize("source", ["wheel", "editable"])
def test_a_jobs_own_folders_win_its_imports_and_hide_none_of_our_programs(sources, source, venv, tmp_path):
    pip(venv, "install", "--no-deps", "--no-compile", *["-e"] * (source == "editable"), sources[source])
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(LIBRARIES)
    python, code = venv / "bin" / "python", tmp_path / "code"
    for name in OUR_PACKAGES:
        (code / name).mkdir(parents=True)
        (code / name / "loop.py").write_text(f"print('own {name}')")
    (code / "main.py").write_text("import gpufleet, " + ", ".join(f"{name}.loop" for name in OUR_PACKAGES))
    assert run(python, code / "main.py").splitlines() == [f"own {name}" for name in OUR_PACKAGES]
    assert run(python, "-m", "trainer.loop", cwd=code) == "own trainer\n"

    # As for a job whose environment is a pyproject.toml.
    on_path = os.environ | {"PYTHONPATH": str(code)}
    assert run(python, "-P", "-m", "trainer.loop", env=on_path) == "own trainer\n"
    assert "replay" in run(python, "-P", "-m", "scheduler.sim", "--help", env=on_path)
    run(python, "-c", "import fleet.core, scheduler.sim, trainer.errors, worker.supervisor", cwd=tmp_path)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_full_install_trains_an_adapter_and_serves_its_pages(sources, source, venv, new_lab, tmp_path):
    # The libraries are borrowed from this environment, which spares a download of torch.
    packages = next(venv.glob("lib/*/site-packages"))
    pip(venv, "install", "--no-deps", sources[source])
    (packages / "borrowed.pth").write_text(LIBRARIES)
    pip(venv, "install", "--no-index", "--dry-run", "gpufleet[all]")
    where = run(venv / "bin" / "python", "-c", "import fleet; print(fleet.__file__)", cwd=tmp_path)
    assert where.startswith(str(packages))
    if source == "git":  # pip builds a wheel of it, so with the same files it runs as the wheel does.
        with zipfile.ZipFile(sources["wheel"].removeprefix("file://")) as wheel:
            files = [name for name in wheel.namelist() if ".dist-info/" not in name]
            assert [name for name in files if (packages / name).read_bytes() != wheel.read(name)] == []
        # A server hands out the same code, whether it was installed or runs from its checkout.
        build = "from fleet.inventory import wheels; print(wheels.of_gpufleet().build)"
        assert run(venv / "bin" / "python", "-P", "-c", build) == run(
            sys.executable, "-c", build, cwd=sources["editable"]
        )
        return

    lab = new_lab(worker=True, program=venv / "bin" / "gpufleet")
    model, dataset = save_tiny_model(tmp_path / "model"), CHECKOUT / "examples" / "fleet_log.jsonl"
    job = {"kind": "adapter", "adapter": {"base_model": str(model), "dataset": str(dataset), "steps": 2}}
    (tmp_path / "job.json").write_text(json.dumps(job))
    assert lab.cli_json("submit", tmp_path / "job.json", "--wait")["adapter_id"] == 1

    with httpx2.Client(base_url=lab.url, follow_redirects=True, trust_env=False) as visitor:
        visitor.get(lab.printed_link)
        pages = [visitor.get(path) for path in ("/", "/jobs/1", "/adapters", "/submit", "/admin/")]
        assert [page.status_code for page in pages] == [200] * 5
        static = {path for page in pages for path in re.findall(r'"(/static/[^"]+)"', page.text)}
        assert len(static) > 8
        assert [path for path in static if visitor.get(path).status_code != 200] == []
