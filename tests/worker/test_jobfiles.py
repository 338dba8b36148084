import os

from worker.launch import jobfiles


def test_a_jobs_link_or_pipe_cant_make_the_worker_read_for_it(tmp_path):
    output = tmp_path / "output"
    output.mkdir()
    (tmp_path / "credential").write_text("secret")
    (output / "plain").write_text("result")
    (output / "outward").symlink_to(tmp_path / "credential")
    (output / "inward").symlink_to("plain")
    os.mkfifo(output / "pipe")
    opened = {name: jobfiles.open_inside(output / name, output, None) for name, _ in jobfiles.walk(output)}
    assert {name: file and file.read() for name, file in opened.items()} == {
        "plain": b"result",
        "inward": b"result",
        "outward": None,
        "pipe": None,
    }
    assert jobfiles.open_inside(output / "plain", output, uid=os.getuid() + 1) is None
