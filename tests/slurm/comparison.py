"""Runs the batch scripts here on gpufleet and on Slurm, and returns what each left behind.

Both have two nodes, each with four CPUs and two simulated cards. A script's `# submit:` line, if it has
one, is the shell command that submits it.
"""

import re
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpufleet import Client
from tests.support import netns
from tests.support.lab import GPUFLEET
from tests.support.slurm import slurm
from tests.support.waiting import until

SCRIPTS = Path(__file__).with_name("scripts")
NAMES = sorted(path.stem for path in SCRIPTS.glob("*.sbatch"))
NODES = ("birch", "cedar")


def add_nodes(lab):
    for node in NODES:
        lab.add_worker(node, "--cpus", 4, "--simulate", "a100:40960,a100:40960")
    (inventory := lab.folder / "nodes.csv").write_text("name,labels\nbirch,fast=true\ncedar,fast=true\n")
    lab.cli("nodes", "import", inventory)
    # With three digits, an id can't be taken for a task's index.
    sweep = lab.post("/sweeps", command="true {n}", sweep={"n": "1..100"}, start_at="2999-01-01T00:00Z")
    lab.post(f"/sweeps/{sweep['id']}/cancel")


def _submit(name, top, sbatch, env):
    """Return the folder that it was submitted from, and the ids that sbatch printed."""
    folder, printed = top / name, top / f"{name}.ids"
    (folder / "logs").mkdir(parents=True)
    for file in (f"{name}.sbatch", "show.sh", "settings.txt"):
        shutil.copy(SCRIPTS / file, folder)
    line = re.search("(?m)^# submit: (.*)", (folder / f"{name}.sbatch").read_text())
    function = f'sbatch() {{ command {sbatch} --parsable "$@" | tee -a {printed}; }}'
    command = f"set -e -o pipefail; {function}; {line[1] if line else f'sbatch {name}.sbatch'}"
    done = subprocess.run(["bash", "-c", command], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{name}: {done.stderr}"
    return folder, [int(word) for word in printed.read_text().split()]


def _outcome(folder, ids, codes):
    def without_ids(text):
        return re.sub(rf"(?<!\d)({'|'.join(map(str, ids))})(?!\d)", "ID", text)

    files = [path for path in folder.rglob("*") if path.is_file()]
    found = sorted(
        (without_ids(str(path.relative_to(folder))), without_ids(path.read_text())) for path in files
    )
    return {"exit codes": sorted(codes), "files": found}


def on_slurm(names, top):
    def run():
        netns.enter(network.namespaces[0])
        # The folder's name is short, as it holds sockets.
        with tempfile.TemporaryDirectory() as own, slurm(Path(own), NODES, cpus=4, cards=2) as env:

            def ask(*argv):
                return subprocess.check_output(argv, env=env, text=True)

            def is_over():
                # Slurm keeps a requeued job back for two minutes, which shows nothing about the script.
                for job in ask("squeue", "-h", "-t", "PD", "-n", "requeued.sbatch", "-o", "%i").split():
                    subprocess.run(["scontrol", "update", f"JobId={job}", "StartTime=now"], env=env)
                left = ask("squeue", "-h")
                assert "launch failed" not in left, left
                return not left

            def outcome(folder, ids):
                shown = "".join(ask("scontrol", "-o", "show", "job", str(one)) for one in ids)
                return _outcome(folder, ids, map(int, re.findall(r" ExitCode=(\d+)", shown)))

            submitted = {name: _submit(name, top, "sbatch", env) for name in names}
            until(is_over, lambda: ask("squeue"), timeout_s=400)
            return {name: outcome(*found) for name, found in submitted.items()}

    top.mkdir(parents=True)
    with netns.Network(1) as network, ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def on_gpufleet(names, top, lab):
    def outcome(folder, ids):
        jobs = []
        for job in map(client.job, ids):
            members = client.sweep(job.sweep_id).job_ids if job.sweep_id else [job.id]
            jobs += [client.wait(one, timeout_s=400) for one in members]
        for job in sorted(jobs, key=lambda job: job.ended_at):
            for path, data in lab.files(job.id).items():
                (file := folder / path.removeprefix("workdir/")).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(data)
        return _outcome(folder, ids, [job.exit_code for job in jobs])

    submitted = {name: _submit(name, top, f"{GPUFLEET} sbatch", lab.env) for name in names}
    with Client(lab.url, lab.connection.token) as client:
        return {name: outcome(*found) for name, found in submitted.items()}
