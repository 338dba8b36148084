"""A job in a real container, of an image made here from busybox."""

import functools
import http.server
import os
import pwd
import shutil
import subprocess
import threading

import pytest

from tests.support.nvml import FakeDriver, card
from tests.support.programs import program
from tests.support.waiting import until

IMAGE = "localhost/gpufleet-test"
# Podman asks for high limits by default, and crun refuses a host with both versions of cgroups.
CONFIG = '[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]\n[engine]\nruntime = "runc"'
STORAGE = '[storage]\ndriver = "vfs"\ngraphroot = "{0}/images"\nrunroot = "{0}/run"'

# Every registry that Podman could mean by a short name is the test's own.
REGISTRIES = '[[registry]]\nprefix = "*.io"\nlocation = "127.0.0.1:{0}"\ninsecure = true'


@pytest.fixture(scope="module")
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
        "CONTAINERS_REGISTRIES_CONF": f"{folder}/registries.conf",
    }
    (folder / "registries.conf").touch()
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


class Registry(http.server.SimpleHTTPRequestHandler):
    """Serves a folder that Podman pushed to as the image lab/tools."""

    extensions_map = {".json": "application/vnd.oci.image.manifest.v1+json"}

    def translate_path(self, path):
        name = path.removeprefix("/v2/lab/tools/").replace("manifests/latest", "manifest.json")
        return (
            self.directory if path == "/v2/" else super().translate_path(name.removeprefix("blobs/sha256:"))
        )


@pytest.fixture
def registry(podman, tmp_path):
    assert podman("push", "--format=oci", IMAGE, f"dir:{tmp_path}/pushed").returncode == 0
    handler = functools.partial(Registry, directory=tmp_path / "pushed")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with open(podman.env["CONTAINERS_REGISTRIES_CONF"], "w") as file:
            file.write(REGISTRIES.format(server.server_port))
        yield
        server.shutdown()


@pytest.fixture(scope="module")
def lab(podman, server, tmp_path_factory):
    """Its node has a card, and a Podman that was never told of it."""
    driver = FakeDriver(tmp_path_factory.mktemp("driver"))
    driver.show(card())
    only_podman = {"DOCKER_HOST": f"unix://{tmp_path_factory.getbasetemp()}/absent"}
    limited = ["prlimit", "--nofile=2000", "--nproc=4000"]
    server.add_worker(
        "birch", "--containers", "auto", env=podman.env | driver.env | only_podman, prefix=limited
    )
    return server


def test_an_engine_that_cant_pass_cards_gets_only_jobs_without_one(lab, podman):
    assert "Podman can't pass cards" in until(lambda: lab.node("birch")["containers_problem"])
    job = {"command": "true", "environment": f"image:{IMAGE}", "resources": {"gpus": 1}}
    assert "engine that can pass cards" in lab.http.post("/jobs", json=job).json()["detail"]


def test_a_short_name_means_what_it_does_to_docker_and_the_job_has_a_name_and_limits(lab, registry):
    job = lab.run("echo $USER $LOGNAME; ulimit -n", environment="image:lab/tools")
    name = pwd.getpwuid(os.getuid()).pw_name
    assert job["log"].split() == [name, name, "2000"]
    missing = lab.run("true", environment="image:lab/absent")
    assert missing["attempts"][0]["reason"] == "setup_failed"


def test_a_container_gets_its_secret_data_and_output_folder_and_goes_with_its_job(podman, lab, tmp_path):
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
