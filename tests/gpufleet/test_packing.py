import io
import os
import subprocess
import tarfile

import pytest

from gpufleet import packing
from gpufleet.errors import UserError


def pack(folder):
    packing.pack_folder(folder, archive := io.BytesIO())
    return archive.getvalue()


def test_ignored_files_and_environments_stay_out_and_the_bytes_depend_on_content_alone(tmp_path):
    files = {".gitignore": "*.log\r\n!keep.log\r\n", "src/.gpufleetignore": "big/", "env/pyvenv.cfg": ""}
    files |= dict.fromkeys(["run.log", "keep.log", "src/a.py", "src/big/x", ".git/HEAD"], "")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    first = pack(tmp_path)
    with tarfile.open(fileobj=io.BytesIO(first)) as tar:
        assert tar.getnames() == [".gitignore", "keep.log", "src", "src/.gpufleetignore", "src/a.py"]
    listed = packing.select(dict.fromkeys(files, 1), files)
    assert listed == [".gitignore", "keep.log", "src/.gpufleetignore", "src/a.py"]
    os.utime(tmp_path / "src/a.py", (1, 1))
    assert pack(tmp_path) == first


def test_too_large_a_folder_is_refused_naming_its_biggest_file(tmp_path):
    with (tmp_path / "weights.bin").open("wb") as file:
        file.truncate(packing.MAX_CODE_BYTES + 1)
    with pytest.raises(UserError, match=r"weights\.bin.*\.gpufleetignore"):
        pack(tmp_path)


def test_the_repositorys_rules_reach_a_subfolder_unless_they_leave_it_out(tmp_path):
    for name in (".git/HEAD", "src/a.py", "src/a.log", "runs/a.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / ".gitignore").write_bytes(b"# caf\xe9\n*.log\nruns/\n!\n")
    for folder in ("src", "runs"):
        with tarfile.open(fileobj=io.BytesIO(pack(tmp_path / folder))) as tar:
            assert tar.getnames() == ["a.py"]


def test_in_a_repository_what_git_tracks_goes_and_what_it_ignores_stays(tmp_path):
    def git(*words, folder=tmp_path):
        subprocess.run(["git", *words], cwd=folder, check=True, capture_output=True)

    files = {
        ".gitignore": "log*\n*.out\nbig/\n",
        ".gpufleetignore": "!back.out\nnotes",
        "lib/.gitignore": "*.o",
    }
    files |= dict.fromkeys(["pkg/logic.py", "pkg/log.txt", "new.py", "private", "back.out", "notes"], "")
    files |= dict.fromkeys(["runs/1.out", "big/a.py", "lib/a.c", "lib/a.o"], "")
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    git("init"), git("add", "--force", "pkg/logic.py", "notes"), git("init", folder=tmp_path / "lib")
    (tmp_path / ".git/info/exclude").write_text("private")
    with tarfile.open(fileobj=io.BytesIO(pack(tmp_path))) as tar:
        names = {name for name in tar.getnames() if "ignore" not in name}
    assert names == {"back.out", "lib", "lib/a.c", "new.py", "pkg", "pkg/logic.py", "runs"}
    with tarfile.open(fileobj=io.BytesIO(pack(tmp_path / "big"))) as tar:
        assert tar.getnames() == ["a.py"]
