"""Checks of docker/ under the guest's Docker: both images build, and the compose stack runs a job."""

import contextlib
import functools
import http.server
import shutil
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

import yaml

from benchmarks.guest.disk import Builder, call
from benchmarks.guest.machine import Guest
from tests.support.waiting import until

PROJECT = Path(__file__).parents[2]
COMPOSE = "cd /root/gpufleet/docker; COMPOSE_HTTP_TIMEOUT=900 docker-compose --ansi never --profile worker"
TARGETS = ("server", "worker")
SETTINGS = "GPUFLEET_PUBLIC_URL=https://fleet.example.org\nPOSTGRES_PASSWORD=a1\nREDIS_PASSWORD=b2\n"
AS_POSTGRES = """FROM redis:7
ENV PATH=/usr/lib/postgresql/15/bin:$PATH PGDATA=/var/lib/postgresql/data
USER postgres
CMD ["start-postgres"]
"""


def load_base(guest: Guest, builder: Builder) -> None:
    """Give Docker the image that the Dockerfile starts from, made with debootstrap and not pulled."""
    if not guest.succeeds("docker image inspect debian:12-slim"):
        guest.run_on_file("docker import - debian:12-slim", builder.folder / "base.tar")


@contextlib.contextmanager
def index_with(wheel: Path, guest: Guest) -> Iterator[str]:
    """Serve a package index that has one torch wheel, on the guest's loopback."""
    folder = guest.folder / "index"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "torch").mkdir(parents=True)
    (folder / "torch" / wheel.name).symlink_to(wheel.resolve())
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        guest.share_port(server.server_port)
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def _compose_file() -> str:
    """Return the compose file, less the cards that the guest lacks and with the patience that it needs."""
    stack = yaml.safe_load((PROJECT / "docker/compose.yaml").read_text())
    del stack["services"]["worker"]["deploy"]
    stack["services"]["worker"]["build"]["network"] = "host"  # To reach the index.
    for service in stack["services"].values():
        service["healthcheck"] |= {"start_period": "30m", "timeout": "2m"}
    return yaml.safe_dump(stack)


def _build_natively(guest: Guest, builder: Builder, index: str) -> None:
    """Build the images with this machine's Podman, in a store of their own, and load them into Docker."""
    podman = ["podman", "--root", builder.folder / "store", "--runroot", builder.folder / "store-run"]
    if subprocess.run([*podman, "image", "exists", "localhost/base"]).returncode:
        call(*podman, "import", builder.folder / "base.tar", "localhost/base")
    build = [*podman, "build", "--isolation=chroot", "--network=host", "--pull-never", "--format=docker"]
    build += ["--build-arg=BASE=localhost/base", f"--build-arg=TORCH_INDEX={index}"]
    for target in TARGETS:
        call(*build, f"--target={target}", f"--tag={target}", f"--file={PROJECT}/docker/Dockerfile", PROJECT)
    (archive := builder.folder / "images.tar").unlink(missing_ok=True)
    call(*podman, "save", "--multi-image-archive", "--output", archive, *TARGETS)
    guest.run_on_file("docker load", archive)
    for target in TARGETS:
        guest.run(f"docker tag localhost/{target} docker_{target}")


def both_images_build(guest: Guest, builder: Builder, index: str, torch_wheel: Path, natively: bool) -> str:
    listed = subprocess.check_output(["git", "ls-files", "-z"], cwd=PROJECT)
    source = subprocess.check_output(["tar", "-c", "--null", "-T", "-"], cwd=PROJECT, input=listed)
    guest.run("rm -rf /root/gpufleet; mkdir /root/gpufleet; tar -xC /root/gpufleet", source)
    guest.run("cat > /root/gpufleet/docker/compose.yaml", _compose_file().encode())
    guest.run("cat > /root/gpufleet/docker/.env", f"{SETTINGS}TORCH_INDEX={index}\n".encode())
    if natively:
        _build_natively(guest, builder, index)
    else:
        load_base(guest, builder)
        guest.run(f"{COMPOSE} build > /root/build.log 2>&1 || {{ tail -n 40 /root/build.log; false; }}")
    torch = guest.run(
        "docker run --rm --entrypoint sh docker_worker -c 'ls -d /opt/gpufleet/lib/*/*/torch-*'"
    )
    version = torch_wheel.name.split("-")[1]
    assert torch.endswith(f"/torch-{version}.dist-info"), torch
    sizes = guest.run("docker images --format '{{.Repository}} {{.Size}}' 'docker_*'")
    return f"{', '.join(sizes.splitlines())}; torch {version} from TORCH_INDEX"


def the_compose_stack_runs_a_job(guest: Guest, builder: Builder) -> str:
    if not guest.succeeds("docker image inspect postgres:15"):
        guest.run_on_file(
            "docker import -c 'ENV PATH=/usr/local/bin:/usr/bin:/bin' - redis:7", builder.services()
        )
        guest.run("docker build --tag postgres:15 -", AS_POSTGRES.encode())

    def wait_until_healthy(service: str) -> None:
        asked = f"docker inspect --format '{{{{.State.Health.Status}}}}' docker_{service}_1"
        until(lambda: guest.run(f"sleep 5; {asked}") == "healthy", lambda: guest.run(f"{COMPOSE} logs"), 1200)

    cli = "docker exec docker_server_1 gpufleet"
    try:
        guest.run(f"{COMPOSE} up --no-build --detach server")
        wait_until_healthy("server")
        token = guest.run(f"{cli} nodes add | grep -o 'gfj_[A-Za-z0-9_-]*' | head -n 1")
        guest.run(f"export JOIN_TOKEN={token}; {COMPOSE} up --no-build --detach")
        wait_until_healthy("worker")
        program = "import getpass, torch; print(getpass.getuser(), torch.ones(3).sum().item())"
        said = guest.run(f"""{cli} run --wait -- sh -c 'python -c "{program}"; ulimit -l' 2> /dev/null""")
        assert said.split() == ["fleet-jobs", "3.0", "unlimited"], said
    finally:
        guest.run(f"{COMPOSE} logs > /root/stack.log; {COMPOSE} down --volumes")
    return "four services healthy; a job ran torch as fleet-jobs"
