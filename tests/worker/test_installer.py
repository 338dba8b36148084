"""The installer's choices, and its upkeep of releases."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import uv

from gpufleet import torch_builds
from gpufleet.errors import UserError
from tests.support.nvml import MISMATCH, card
from tests.support.wheelhouse import write_wheel
from worker.install import release, service
from worker.install.layout import Installation

ROOT = Path(__file__).parents[2]
PASCAL, VOLTA, TURING, AMPERE, HOPPER, BLACKWELL = (6, 1), (7, 0), (7, 5), (8, 6), (9, 0), (12, 0)


@pytest.mark.parametrize(
    ("driver", "capabilities", "machine", "build"),
    [
        ("580.95.05", [TURING, HOPPER, BLACKWELL], "x86_64", "cu130"),
        ("580.95.05", [PASCAL], "x86_64", "cu126"),
        ("580.95.05", [VOLTA, AMPERE], "x86_64", "cu126"),
        ("535.183.01", [HOPPER], "x86_64", "cu126"),
        ("570.86.10", [AMPERE, BLACKWELL], "x86_64", "cu128"),
        ("470.256.02", [VOLTA], "x86_64", "cu118"),
        ("580.95.05", [PASCAL, PASCAL, BLACKWELL], "x86_64", "cu126"),
        ("580.95.05", [(12, 1)], "aarch64", "cu130"),
        ("418.87", [VOLTA], "x86_64", None),
        ("470.256.02", [(3, 7)], "x86_64", None),
        ("", [AMPERE], "x86_64", None),
    ],
)
def test_the_build_of_torch_fits_the_driver_and_the_most_cards(driver, capabilities, machine, build):
    chosen = torch_builds.choose(driver, capabilities, machine)
    assert (chosen and chosen.name) == build


def test_the_advice_never_names_the_build_that_has_just_failed(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    assert "--torch-backend cu126" in torch_builds.advice("580.95", [VOLTA], "13.0")
    assert "pip install" not in torch_builds.advice("580.95", [VOLTA], "12.6")
    assert "leaves out compute capability 6.1" in torch_builds.advice("580.95", [PASCAL, BLACKWELL], "13.0")
    assert "Upgrade the driver" in torch_builds.advice("418.87", [VOLTA], "13.0")


def test_torch_comes_from_its_own_mirror_though_the_usual_one_has_the_tested_version(tmp_path):
    for index, version in (("usual", "2.13.0"), ("cu128", "2.11.0+cu128")):
        (folder := tmp_path / index / "torch").mkdir(parents=True)
        name = write_wheel(folder, "torch", version).name
        (folder / "index.html").write_text(f'<a href="{name}">{name}</a>')
    ours = write_wheel(tmp_path, "gpufleet", "1", {"fleet/requirements.txt": "torch==2.13.0"})
    installation = Installation(tmp_path / "home")
    installation.releases.mkdir(parents=True)
    (installation.folder / "uv").symlink_to(uv.find_uv_bin())
    mirrors = {"index_url": f"{tmp_path.as_uri()}/usual", "torch_index_url": f"{tmp_path.as_uri()}/{{build}}"}

    def build(torch):
        options = release.Options(torch=torch, **mirrors)
        release.build(
            installation, new := installation.new_release(), ours, write_wheel(tmp_path, "pip", "1"), options
        )
        return new

    assert list(build("cu128").glob("lib/*/site-packages/torch-2.11.0+cu128.dist-info"))
    with pytest.raises(UserError, match="--torch-index-url has no torch"):
        build("cu126")
    assert len(list(installation.releases.iterdir())) == 1


@pytest.mark.parametrize(
    ("init", "said"), [("!9", "cpu"), (MISMATCH, "does not answer"), ("!crash", "does not answer")]
)
def test_a_broken_driver_does_not_pass_for_a_host_without_cards(driver, init, said):
    driver.show(card(capability="8.9"), init=init)
    # With -S, as the installer has only the standard library.
    code = "import worker.install.main, worker.install.cards as cards; print(cards.fitting_build()[0])"
    asked = subprocess.run(
        [sys.executable, "-S", "-c", code], cwd=ROOT, env=driver.env, capture_output=True, text=True
    )
    assert said in asked.stdout + asked.stderr


def test_the_installer_is_written_for_python_3_10():
    shared = [f"gpufleet/{name}.py" for name in ("__init__", "errors", "files", "injob", "torch_builds")]
    for path in [
        *ROOT.glob("worker/install/*.py"),
        *map(ROOT.joinpath, [*shared, "fleet/inventory/bootstrap.py"]),
    ]:
        tree = ast.parse(path.read_text(), feature_version=(3, 10))
        imported = {
            one.name
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for one in node.names
        }
        assert imported.isdisjoint({"tomllib", "Self", "StrEnum", "UTC"}), path


def test_a_release_is_deleted_once_the_launches_that_it_may_have_started_have_ended(tmp_path):
    installation = Installation(tmp_path)
    old, new = installation.new_release(), installation.new_release()
    old.mkdir(parents=True)
    new.mkdir()
    installation.switch_to(new)
    installation.remove_unused({"early", "long"})
    installation.remove_unused({"long", "late"})
    assert old.exists()
    installation.remove_unused({"late"})
    assert (old.exists(), new.exists()) == (False, True)


def test_the_unit_of_a_worker_with_another_home_is_not_overwritten(tmp_path, monkeypatch):
    monkeypatch.setattr(service, "UNIT", tmp_path / "gpufleet-worker.service")
    service.UNIT.write_text("[Unit]")
    with pytest.raises(UserError, match="another home"):
        service.check_unit_is_ours(tmp_path)
