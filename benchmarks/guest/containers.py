"""Checks of jobs in containers, under Docker and under rootless Podman."""

import json

from benchmarks.guest.disk import Builder
from benchmarks.guest.images import load_base
from benchmarks.guest.node import PYTHON, TAKE_400_MIB, Node

IMAGE = "debian:12-slim"
CARD = "GPU-0123"
# Stands in for what `nvidia-ctk cdi generate` writes: the guest has no card.
CDI = {
    "cdiVersion": "0.3.0",
    "kind": "nvidia.com/gpu",
    "devices": [{"name": CARD, "containerEdits": {"env": ["A=1"]}}],
}
TRIAL = f"""
import os, sys
from gpufleet.wire import CardReading
from worker.devices.base import Cards
from worker.devices.nvidia.provider import NvidiaProvider
from worker.environments.engines import find_engine

class OneCard(NvidiaProvider):
    def __init__(self): pass
    def read(self): return Cards([CardReading(uuid="{CARD}", index=0)])

finding = find_engine("auto", None, dict(os.environ), OneCard())
print(finding.engine.name, finding.passes_cards, finding.problem)
"""


def _jobs_run_in(node: Node, engine: str, listing: str) -> str:
    node.guest.run(
        "groupadd -f scans; usermod -aG scans fleet-jobs; install -d -m 750 -g scans /srv/scans; "
        "echo readable > /srv/scans/file"
    )
    node.lab.http.put("/datasets/scans", json={"paths": {"*": "/srv/scans"}})
    node.with_options("--containers", engine)
    node.wait_until(lambda: node.shown["containers"] == engine)
    job = {"environment": f"image:{IMAGE}", "grace": "1s"}
    script = "test ! -e /boot/grub -a ! -e /usr/bin/ssh; id -un; echo $USER; cat {data.scans}/file; ulimit -l"
    said = node.ended(node.submit(f"set -e; {script}", datasets=["scans"], **job))
    assert said.split() == ["fleet-jobs", "fleet-jobs", "readable", "unlimited"], said
    node.ended(node.submit(TAKE_400_MIB, **job), "host_out_of_memory")
    held = node.busy_share(0.2, **job)
    assert held < 0.24, f"{held:.2f} cores with 0.2 CPUs"
    waiting = node.start_waiting("echo done", **job)
    node.after("systemctl restart gpufleet-worker")
    inside = node.lab.cli("exec", waiting, "--no-tty", "--", "test -e /usr/bin/ssh || id -un")
    assert (inside.stdout, inside.stderr) == ("fleet-jobs\n", ""), inside
    assert "gpufleet-" in node.guest.run(listing)
    node.lab.post(f"/jobs/{waiting}/cancel")
    node.ended(waiting, "cancelled")
    assert "gpufleet-" not in node.guest.run(listing)
    version = node.guest.run(f"{engine} --version")
    return f"{version}: name, groups, locked memory, RAM, {held:.2f} of 0.2 CPUs, a restart, exec and cancel"


def a_job_runs_under_docker(node: Node, builder: Builder) -> str:
    load_base(node.guest, builder)
    node.guest.run("gpasswd -d fleet-jobs docker || true")
    node.with_options("--containers", "docker")
    assert "permission denied" in node.wait_until(lambda: node.shown["containers_problem"])
    node.guest.run("usermod -aG docker fleet-jobs")
    return _jobs_run_in(node, "docker", "docker ps --all")


def a_job_runs_under_rootless_podman(node: Node, builder: Builder) -> str:
    podman = "env -C / setpriv --reuid fleet-jobs --regid fleet-jobs --init-groups --reset-env podman"
    if not node.guest.succeeds(f"{podman} image exists {IMAGE}"):
        node.guest.run_on_file(f"{podman} import - localhost/{IMAGE}", builder.folder / "base.tar")
    return _jobs_run_in(node, "podman", f"{podman} ps --all")


def engines_are_tried_with_a_card(node: Node) -> str:
    without = node.guest.run(f"rm -rf /etc/cdi; {PYTHON} -", TRIAL.encode())
    assert without.startswith("podman False Podman can't pass") and "Docker can't pass cards" in without, (
        without
    )
    node.guest.run("mkdir /etc/cdi; cat > /etc/cdi/nvidia.json", json.dumps(CDI).encode())
    with_cdi = node.guest.run(f"{PYTHON} -; rm -r /etc/cdi", TRIAL.encode())
    version = node.guest.run("podman --version").split()[-1]
    can_pass = [int(part) for part in version.split(".")[:2]] >= [4, 1]
    assert with_cdi.startswith(f"podman {can_pass}"), with_cdi
    return f"neither passes one without the toolkit; Podman {version} with a CDI file: {can_pass}"
