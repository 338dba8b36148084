"""Checks of the worker under systemd and cgroup v2: the install, the limits, restarts and upgrades."""

import json
import shlex
from collections.abc import Callable

from benchmarks.guest.node import HOME, PYTHON, TAKE_400_MIB, UNIT, Node

SLICE = "system-gpufleet.slice"
# uv has its own list of certificates, and an index may be signed by one that only this machine trusts.
TRUSTING = "export SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt"
UNIT_OF_0_1_0 = f"""[Service]
ExecStart={PYTHON} -P -m gpufleet worker --home {HOME}
Restart=always
KillMode=process
OOMPolicy=continue
Delegate=yes
DelegateSubgroup=gpufleet-worker
"""


def remove_earlier_workers(node: Node) -> None:
    node.guest.run(
        "systemctl disable --now gpufleet-worker plain-worker || true; "
        "systemctl kill --signal KILL 'system-gpufleet*.slice' || true; "
        f"rm -rf {HOME} /home/plain/worker /etc/systemd/system/*-worker.service /dev/shm/go-*; "
        "systemctl daemon-reload; systemctl reset-failed"
    )


def one_line_installs_a_worker(node: Node, options: list[str]) -> str:
    remove_earlier_workers(node)
    node.guest.run(f"systemctl set-environment {TRUSTING.split()[1]}")
    line = node.lab.post("/join-tokens")["command"]
    enforcement = node.after(f"{TRUSTING}; PATH=/opt/python/bin:$PATH {line} {shlex.join(options)}")
    assert enforcement == node.shown["enforcement"] == "cgroup v2", enforcement
    assert node.guest.run(f"systemctl is-enabled {UNIT}") == "enabled"
    said = node.ended(node.submit("id -un; ulimit -n; ulimit -l; cat /proc/self/cgroup")).split()
    assert said[:3] == ["fleet-jobs", "524288", "unlimited"] and f"/{UNIT}-jobs.service/" in said[3], said
    return f"a job ran as {said[0]}, with {said[1]} open files and {said[2]} locked memory"


def limits_hold(node: Node) -> str:
    node.ended(node.submit(TAKE_400_MIB, ram="600MiB"))
    node.ended(node.submit(TAKE_400_MIB), "host_out_of_memory")
    held, free = node.busy_share(0.2), node.busy_share(2)
    assert held < 0.24 and free > 1.5 * held, f"{held:.2f} cores with 0.2 CPUs, and {free:.2f} with 2"
    return f"400 MiB ran in 600 and were killed in 200; 0.2 CPUs got {held:.2f} cores, and 2 got {free:.2f}"


def _jobs_outlive(node: Node, *actions: str | Callable[[], object]) -> None:
    """Two jobs wait through the actions. One must then succeed, and the other still hit its RAM limit."""
    modest, greedy = node.start_waiting("echo done"), node.start_waiting(TAKE_400_MIB)
    for action in actions:
        assert node.after(action) == "cgroup v2"
    node.release(modest)
    node.release(greedy)
    assert node.ended(modest).split() == ["waiting", "done"]
    node.ended(greedy, "host_out_of_memory")


def jobs_outlive_restarts(node: Node) -> str:
    _jobs_outlive(
        node,
        f"systemctl restart {node.unit}",
        f"kill -KILL $(systemctl show --property MainPID --value {node.unit})",
        f"systemctl stop {node.unit}; systemctl daemon-reexec; systemctl start {node.unit}",
    )
    return "through a restart, a kill and a stop; their RAM limits held afterwards"


def jobs_outlive_an_upgrade(node: Node) -> str:
    current = f"readlink {HOME}/install/current"
    before = node.guest.run(current)
    _jobs_outlive(node, lambda: node.lab.cli("nodes", "upgrade", node.name, "--reinstall"))
    assert node.guest.run(current) != before
    assert "/gpufleet-worker-jobs.service/" in node.ended(node.submit("cat /proc/self/cgroup"))
    return "the worker runs a new release; their RAM limits held afterwards"


def a_unit_of_0_1_0_is_replaced_under_a_job(node: Node) -> str:
    path = f"/etc/systemd/system/{UNIT}.service"
    node.guest.run(f"systemctl stop {UNIT}; cat > {path}; systemctl daemon-reload", UNIT_OF_0_1_0.encode())
    before = node.after(f"systemctl start {UNIT}")
    warned = [check["name"] for check in _doctor(node) if "--write-unit" in check["fix"]]
    job = node.start_waiting("echo done")
    assert node.with_options() == "cgroup v2"
    node.release(job)
    node.ended(job)
    assert not [check for check in _doctor(node) if "--write-unit" in check["fix"]]
    assert "limits" in warned or before == "cgroup v2", warned
    return (
        f"limits by {before} before, and by cgroup v2 after; doctor had warned of: {', '.join(warned) or '-'}"
    )


def a_worker_without_root_gets_cgroups(node: Node) -> str:
    plain = Node(node.guest, node.lab, "plain", "plain-worker")
    joining = f"--server {node.lab.url} --token {node.lab.post('/join-tokens')['token']} --name plain"
    worker = f"{PYTHON} -m gpufleet worker --home /home/plain/worker --containers off {joining}"
    node.guest.run(f"id plain || useradd -m plain; sudo -iu plain {worker} --write-unit plain-worker.service")
    try:
        start = "mv /home/plain/plain-worker.service /etc/systemd/system; systemctl start plain-worker"
        assert plain.after(start) == "cgroup v2"
        _jobs_outlive(plain, "systemctl restart plain-worker")
    finally:
        node.guest.run("systemctl stop plain-worker")
    return "its jobs outlived a restart, and their RAM limits held afterwards"


def shared_memory_is_no_room(node: Node) -> str:
    def room_mb() -> int:
        read = "from gpufleet.hostmemory import read_memory; print(read_memory().available_mb)"
        return int(node.guest.run(f"systemd-run --quiet --pipe --slice {SLICE} {PYTHON} -c '{read}'"))

    def room_beside(file: str) -> int:
        job = node.start_waiting(f"rm {file}", f"head -c 600M /dev/zero > {file}; sync {file}", ram="1GiB")
        room = room_mb()
        node.release(job)
        node.ended(job)
        return room

    node.guest.run(f"systemctl set-property --runtime {SLICE} MemoryMax=2G")
    try:
        empty, cached, shared = room_mb(), room_beside("/var/tmp/held"), room_beside("/dev/shm/held")
    finally:
        node.guest.run(f"systemctl set-property --runtime {SLICE} MemoryMax=infinity")
    said = f"{empty} MiB of 2048 at first, {cached} beside 600 of page cache, {shared} beside 600 in /dev/shm"
    assert empty < 2048 and abs(empty - cached) < 150 and abs(empty - 600 - shared) < 150, said
    return said


def doctor_warns_of_remove_ipc(node: Node) -> str:
    def outlives_a_logout() -> bool:
        node.guest.run(
            "sudo -u fleet-jobs touch /dev/shm/batch; "
            "systemd-run --quiet --wait --uid fleet-jobs --property PAMName=login sleep 5; sleep 30"
        )
        return node.guest.succeeds("rm /dev/shm/batch")

    def finding() -> dict[str, str]:
        return next(check for check in _doctor(node) if check["name"] == "shared memory")

    node.guest.run("loginctl disable-linger fleet-jobs")
    warning = finding()
    assert warning["status"] == "warn" and not outlives_a_logout()
    node.guest.run(warning["fix"])
    assert finding()["status"] == "ok" and outlives_a_logout()
    node.guest.run("loginctl disable-linger fleet-jobs")
    return f"a logout emptied /dev/shm, and no longer did after `{warning['fix']}`"


def _doctor(node: Node) -> list[dict[str, str]]:
    return json.loads(
        node.guest.run(f"{PYTHON} -m gpufleet doctor --home {HOME} --json 2> /dev/null || true")
    )
