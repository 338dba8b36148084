"""A job in a real container, of an image made here from busybox."""

import os
import shutil
import subprocess

import pytest

from tests.support.programs import program

IMAGE = "localhost/gpufleet-test"
# Podman asks for high limits by default, and crun refuses a host with both versions of cgroups.
CONFIG = '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n[engine]\nruntime = "runc"'
STORAGE = '[storage]\ndriver = "vfs"\ngraphroot = "{0}/images"\nrunroot = "{0}/run"'


@pytest.fixture
def podman(tmp_path_factory):
    folder, engine = tmp_path_factory.mktemp("podman"), program("podman", "podman runc catatonit")
    (folder / "root" / "bin").mkdir(parents=True)
    for name in ("sh", "sleep", "touch"):
        shutil.copy(program("busybox", "busybox-static"), folder / "root" / "bin" / name)
    (folder / "containers.conf").write_text(CONFIG)
    (folder / "storage.conf").write_text(STORAGE.format(folder))

    def call(*words):
        return subprocess.run([engine, *words], env=os.environ | call.env, capture_output=True, text=True)

    call.env = {
        "CONTAINERS_CONF": f"{folder}/containers.conf",
        "CONTAINERS_STORAGE_CONF": f"{folder}/storage.conf",
    }
    call(
        "import",
        "--change=ENV=PYTHONPATH=/of/the/image",
        shutil.make_archive(folder / "image", "tar", folder / "root"),
        IMAGE,
    )
    if (
        trial := call("run", "--rm", "--network=host", "--ipc=host", "--cpus=1", IMAGE, "sh", "-c", ":")
    ).returncode:
        pytest.skip(f"the kernel lets this account run no container: {trial.stderr}")
    return call


def test_a_container_gets_its_secret_data_and_output_folder_and_goes_with_its_job(podman, new_lab, tmp_path):
    lab = new_lab()
    lab.add_worker("birch", env=podman.env)
    lab.http.put("/secrets/KEY", json={"value": "hunter2"})
    lab.http.put("/datasets/scans", json={"paths": {"*": str(tmp_path)}})
    shown = lab.run(["sh", "-c", "echo $A $PYTHONPATH"], environment=f"image:{IMAGE}", setup="export A=1")
    assert shown["log"].startswith("1 /") and shown["log"].endswith("/injected:/of/the/image\n")
    script = 'trap "" TERM; touch {data.scans}/x "$GPUFLEET_OUTPUT_DIR/made"; echo "$KEY ${#KEY}"; sleep 600'
    job = lab.submit(script, environment=f"image:{IMAGE}", secrets=["KEY"], datasets=["scans"], grace="0.5s")
    # The engine copies the two streams apart, so either may come first.
    lab.printed(job, "Read-only file system")
    lab.printed(job, r"\*\*\* 7")
    assert podman("ps", "--quiet").stdout
    for how in ("--no-tty", "--tty"):
        assert (
            lab.cli("exec", job, how, "--", "test -e /usr || echo inside $KEY").stdout == "inside hunter2\n"
        )
    lab.post(f"/jobs/{job}/cancel")
    assert lab.ended(job)["state"] == "cancelled"
    assert podman("ps", "--all", "--quiet").stdout == ""
    assert [file["path"] for file in lab.get(f"/jobs/{job}/artifacts")["items"]] == ["made"]
    in_a_shell = [
        "--environment",
        f"image:{IMAGE}",
        "--setup",
        "export A=1",
        "--",
        "test -e /usr || echo in $A",
    ]
    assert "in 1" in lab.cli("shell", *in_a_shell).stdout
