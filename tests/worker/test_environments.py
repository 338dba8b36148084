import os
import time
from pathlib import Path

import pytest

from gpufleet.environment_spec import EnvironmentSpec
from gpufleet.errors import UserError
from worker.environments import prefixes, projects, setup, with_pip
from worker.supervisor.folder import LaunchFolder


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())

    return write


def parts():
    return with_pip.from_requirements(Path("requirements.txt"), True, []).parts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_comments_line_ends_and_encodings_do_not_make_another_environment(folder, encoding):
    folder({"requirements.txt": "# mine\r\nsix==1.17.0  # old\r\n\r\nidna\r\n".encode(encoding)})
    assert parts() == ["six==1.17.0", "idna"]


def test_included_files_and_local_packages_count_and_other_code_does_not(folder):
    folder(
        {
            "requirements.txt": "-r more/base.txt\n./lib",
            "more/base.txt": "six",
            "lib/a.py": "1",
            "train.py": "",
        }
    )
    seen = [parts()]
    for edit in ({"train.py": "2"}, {"more/base.txt": "idna"}, {"lib/src/build/a.py": "2"}):
        folder(edit)
        seen.append(parts())
    assert seen[0] == seen[1] != seen[2] != seen[3]


def test_a_pyproject_gives_its_dependencies_and_extras_and_its_code_stays_in_place(folder):
    extras = '[project.optional-dependencies]\nplot = ["idna"]\nall = ["mine[plot]"]'
    folder(
        {"pyproject.toml": f'[project]\nname = "mine"\ndependencies = ["six"]\n{extras}', "src/mine.py": ""}
    )
    recipe = with_pip.from_pyproject(Path("pyproject.toml"), ["all"], [])
    assert (recipe.parts, projects.stand_in(recipe.project, Path("own"))[0]) == (
        ["idna", "six"],
        str(Path("src").resolve()),
    )
    with pytest.raises(ValueError, match="no extra gpu, only: plot, all"):
        with_pip.from_pyproject(Path("pyproject.toml"), ["gpu"], [])


def test_a_conda_environment_is_found_by_name_and_entered_with_its_hooks(folder, tmp_path):
    prefix = "miniforge3/envs/lab"
    folder(
        {f"{prefix}/conda-meta/state": '{"env_vars": {"A": "1"}}', f"{prefix}/etc/conda/activate.d/x.sh": ""}
    )
    found = prefixes.find(EnvironmentSpec(conda="lab"), {"HOME": str(tmp_path)})
    argv, env = prefixes.enter(found, ["python"], {"PATH": "/bin"})
    assert (argv[0], env["A"], env["PATH"]) == ("bash", "1", f"{tmp_path / prefix}/bin:/bin")
    with pytest.raises(UserError, match="no environment other"):
        prefixes.find(EnvironmentSpec(conda="other"), {"HOME": str(tmp_path)})


def test_an_environment_expires_only_when_it_is_old_and_unused(folder, tmp_path):
    cache = tmp_path / "environments" / "0"
    folder({f"{cache}/{name}{end}": "" for name in ("old", "busy", "new") for end in ("/ready", ".lock")})
    for name in ("old", "busy"):
        os.utime(cache / name / "ready", (0, time.time() - 101))
    folder({"launches/one/log": ""})
    LaunchFolder(tmp_path / "launches" / "one").write("run", {"env": {"PATH": f"{cache}/busy/bin:/bin"}})
    setup.expire(tmp_path, keep_s=100)
    assert sorted(path.name for path in cache.iterdir() if path.is_dir()) == ["busy", "new"]
