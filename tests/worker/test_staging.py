import io
import os
import tarfile

import pytest

from gpufleet.errors import UserError
from worker import jobfiles
from worker.staging import unpack


def archive_of(path, *entries):
    with tarfile.open(path, "w") as tar:
        for name, link in entries:
            entry = tarfile.TarInfo(name)
            if link:
                entry.type, entry.linkname = tarfile.SYMTYPE, link
            tar.addfile(entry, io.BytesIO())
    return path


@pytest.mark.parametrize("entries", [[("../escaped", "")], [("up", ".."), ("up/escaped", "")]])
def test_an_archive_cant_write_outside_its_folder(tmp_path, entries):
    (tmp_path / "code").mkdir()
    with pytest.raises(UserError, match="could not be unpacked"):
        unpack(archive_of(tmp_path / "a.tar", *entries), tmp_path / "code")
    assert not (tmp_path / "escaped").exists()


def test_a_jobs_link_or_pipe_cant_make_the_worker_read_for_it(tmp_path):
    output = tmp_path / "output"
    output.mkdir()
    (tmp_path / "credential").write_text("secret")
    (output / "plain").write_text("result")
    (output / "outward").symlink_to(tmp_path / "credential")
    (output / "inward").symlink_to("plain")
    os.mkfifo(output / "pipe")
    opened = {path.name: jobfiles.open_inside(path, output, None) for path in jobfiles.walk(output)}
    assert {name: file and file.read() for name, file in opened.items()} == {
        "plain": b"result",
        "inward": b"result",
        "outward": None,
        "pipe": None,
    }
    assert jobfiles.open_inside(output / "plain", output, uid=os.getuid() + 1) is None
