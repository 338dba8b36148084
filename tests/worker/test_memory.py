"""The RAM probe and the cgroup code, on folder trees that stand for /proc and /sys."""

import pytest

from gpufleet.hostmemory import read_memory
from worker.host import containment
from worker.host.readings import usable_cpus
from worker.supervisor.cgroups import Cgroup

G = 1024**3
AVAILABLE_G = 200
V2_MOUNT = "30 23 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
V1_MOUNT = "33 25 0:29 {} /sys/fs/cgroup/memory rw shared:9 - cgroup cgroup rw,memory"


def meminfo(prefix="", **sizes_g):
    return "".join(f"{prefix}Mem{key}: {int(size * 1024**2)} kB\n" for key, size in sizes_g.items())


def tree(root, cgroup, mount, files):
    files = {
        "proc/meminfo": meminfo(Total=256, Free=90, Available=AVAILABLE_G),
        "proc/self/cgroup": cgroup,
        "proc/self/mountinfo": mount,
        **files,
    }
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if text else "")
    return root


def v2_group(path, limit, current=0, **stat):
    values = {
        "max": limit if isinstance(limit, str) else int(limit * G),
        "current": str(int(current * G)),
        "stat": "\n".join(f"{key} {int(size * G)}" for key, size in {"anon": 1, **stat}.items()),
    }
    return {f"sys/fs/cgroup/{path}/memory.{name}": value for name, value in values.items()}


def v2(root, files):
    return tree(root, "0::/lab/worker", V2_MOUNT, files)


def v1(root, limit, usage, mounted="/"):
    group = "sys/fs/cgroup/memory/lab/memory"
    files = {f"{group}.limit_in_bytes": limit, f"{group}.usage_in_bytes": usage}
    return tree(root, "4:memory:/lab\n0::/", V1_MOUNT.format(mounted), files)


@pytest.mark.parametrize(
    ("limit", "current", "stat", "expected_g"),
    [
        (56, 40, {"inactive_file": 32}, 47.125),
        (56, 40, {"inactive_file": 32, "file_dirty": 4, "file_writeback": 2}, 41.125),
        (32, 30.5, {"file": 26, "inactive_file": 1}, 27),
        (32, 8, {"file": 0.25}, 24.125),
        (32, 4, {"file": 9}, 31.5),
        (16, 15, {"file": 15, "shmem": 15}, 1),
        (16, 15, {"file": 15, "shmem": 11}, 4.75),
        (56, 60, {}, 0),
        ("max", 60, {}, AVAILABLE_G),
        (250, 1, {}, AVAILABLE_G),
    ],
)
def test_room_under_a_v2_limit_counts_clean_page_cache(tmp_path, limit, current, stat, expected_g):
    memory = read_memory(v2(tmp_path, v2_group("lab/worker", limit, current, **stat)))
    assert memory.available_mb == expected_g * 1024


def test_room_under_a_v1_limit_is_the_limit_less_the_usage(tmp_path):
    memory = read_memory(v1(tmp_path, 32 * G, 10 * G))
    assert (memory.total_mb, memory.available_mb) == (32 * 1024, 22 * 1024)


@pytest.mark.parametrize(
    "build",
    [
        lambda root: v1(root, 9223372036854771712, 10 * G),
        lambda root: v1(root, 32 * G, 10 * G, mounted="/another/container"),
        lambda root: tree(root, "", V2_MOUNT, v2_group("lab/worker", 8)),
    ],
    ids=["v1 without a limit", "a group that isn't mounted here", "no cgroup line"],
)
def test_without_a_limit_that_applies_memavailable_stands_alone(tmp_path, build):
    assert read_memory(build(tmp_path)).available_mb == AVAILABLE_G * 1024


def test_a_parents_limit_rules(tmp_path):
    memory = read_memory(v2(tmp_path, v2_group("lab/worker", "max", 1) | v2_group("lab", 16, 6)))
    assert (memory.total_mb, memory.available_mb) == (16 * 1024, 10 * 1024)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (v2_group("lab/worker", "48G"), "48G"),
        ({"sys/fs/cgroup/lab/worker/memory.max": 8 * G}, "memory.current"),
    ],
)
def test_a_limit_that_cant_be_read_makes_memory_unknown_and_says_why(tmp_path, files, named):
    memory = read_memory(v2(tmp_path, files))
    assert memory.available_mb is None
    assert named in memory.problem


@pytest.mark.parametrize(("nodes_free_g", "expected_g"), [([88, 2], 4), ([45, 45], 90), ([90, None], 90)])
def test_free_pages_on_a_numa_host_run_out_with_the_emptiest_node(tmp_path, nodes_free_g, expected_g):
    files = {
        f"sys/devices/system/node/node{n}/meminfo": meminfo(f"Node {n} ", Total=128 * bool(g), Free=g or 0)
        for n, g in enumerate(nodes_free_g)
    }
    assert read_memory(v2(tmp_path, files)).free_mb == expected_g * 1024


def test_a_cpu_quota_above_the_worker_limits_what_it_offers(tmp_path):
    files = {"sys/fs/cgroup/lab/cpu.max": "50000 100000", "sys/fs/cgroup/lab/worker/cpu.max": "max 100000"}
    assert usable_cpus(v2(tmp_path, files)) == 0.5


def procs(*groups, pid=""):
    return {f"sys/fs/cgroup/{group}/cgroup.procs": pid for group in groups}


@pytest.mark.parametrize(
    ("own", "jobs", "idle"),
    [("w.service", "w-jobs.service", "41"), ("w.service/gpufleet-worker", "w.service", "")],
    ids=["the jobs' own unit", "the unit of 0.1.0"],
)
def test_under_v2_only_a_delegated_group_is_divided(tmp_path, own, jobs, idle):
    assert containment.find_parents(v2(tmp_path / "shell", v2_group("lab/worker", "max"))) is None
    assert (
        containment.find_parents(tree(tmp_path / "other", "0::/a.service", V2_MOUNT, procs("a.service")))
        is None
    )
    parents = containment.find_parents(
        tree(tmp_path, f"0::/{own}", V2_MOUNT, procs("", own) | procs(jobs, pid=idle))
    )
    Cgroup(**parents.child("job")).create(cpus=1.5, ram_mb=2048)
    service = tmp_path / "sys/fs/cgroup" / jobs
    assert [file.read_text() for file in service.glob("idle/cgroup.procs")] == [idle] * bool(idle)
    assert (service / "cgroup.subtree_control").read_text() == "+memory +cpu"
    assert (service / "gpufleet-job/cpu.max").read_text() == "150000 100000"
    assert (service / "gpufleet-job/memory.max").read_text() == str(2 * G)
