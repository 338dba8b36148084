import io
import random
import stat
import subprocess
import tarfile

import pytest

from gpufleet.errors import UserError
from worker.launch.archives import unpack

FILE, LINK, HARD, PIPE = tarfile.REGTYPE, tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").mkdir()
    return tmp_path / "code"


def test_what_tar_packed_comes_out_the_same_but_for_special_modes(tmp_path, code):
    script = """
        mkdir -p from/deep/empty && cd from && echo hello > deep/a && touch -d @1000 deep/a && ln deep/a hard
        ln -s deep/a soft && ln -s ../deep deep/again && echo true > run && chmod 4777 run
        tar czf ../a.tgz . ./run
    """
    subprocess.run(["sh", "-ec", script], cwd=tmp_path, check=True)
    unpack(tmp_path / "a.tgz", code)
    assert {(code / name).read_text() for name in ("deep/a", "hard", "soft", "deep/again/a")} == {"hello\n"}
    assert (code / "soft").is_symlink() and (code / "deep/empty").is_dir()
    assert (code / "deep/a").stat().st_mtime == 1000
    assert stat.S_IMODE((code / "run").stat().st_mode) == 0o755


@pytest.mark.parametrize(
    "entries",
    [
        [("../escaped", FILE, "")],
        [("up", LINK, ".."), ("up/escaped", FILE, "")],
        [("up", LINK, ".."), ("up/escaped", LINK, "code")],
        [("own", LINK, "../kept"), ("own", FILE, "")],
        [("own", HARD, "../kept"), ("own", FILE, "")],
        [("here", LINK, "."), ("out", LINK, "here/../kept")],
        [("absolute", LINK, "/etc/passwd")],
        [("a/b", FILE, ""), ("c", HARD, "a")],
        [("pipe", PIPE, "")],
        [("a", FILE, ""), ("a/b", FILE, "")],
        [("x" * 300, FILE, "")],
        [("a/" * 2000, FILE, "")],
    ],
)
def test_an_archive_cant_reach_outside_its_folder(tmp_path, code, entries):
    (tmp_path / "kept").write_text("as it was")
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name, kind, link in entries:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, link
            tar.addfile(entry, io.BytesIO())
    with pytest.raises(UserError, match="could not be unpacked"):
        unpack(tmp_path / "a.tar", code)
    assert {path.name for path in tmp_path.iterdir()} == {"a.tar", "code", "kept"}
    assert (tmp_path / "kept").read_text() == "as it was"


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_damaged_archive_is_the_jobs_fault_and_not_the_nodes(tmp_path, code, compression):
    (tmp_path / "data").write_bytes(random.Random(0).randbytes(150_000).hex().encode())
    with tarfile.open(archive := tmp_path / "a", f"w:{compression}") as tar:
        for name in "abcd":
            tar.add(tmp_path / "data", name)
    packed = archive.read_bytes()
    archive.write_bytes(packed[:-20_000] + b"\xff" * 5000)
    with pytest.raises(UserError, match="could not be unpacked"):
        unpack(archive, code)
