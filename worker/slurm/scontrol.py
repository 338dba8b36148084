"""The parts of `scontrol` that scripts use: listing the job's hosts, and queueing the job again."""

import contextlib
import os
import socket

from gpufleet.errors import UserError
from gpufleet.slurm.values import hosts
from worker.slurm.job import Job, addresses


def main(arguments: list[str]) -> int:
    job = Job.load()
    own = (str(job.job_id), f"{job.array_job_id}_{job.slurm['array_task']}")
    match arguments:
        case ["show", "hostname" | "hostnames", *listed]:
            known = {name: host for name, (host, _) in zip(job.nodes, addresses(), strict=True)}
            for name in hosts(",".join(listed) or os.environ["SLURM_JOB_NODELIST"]):
                # Of nodes on one machine, `srun -w` takes the address for the first.
                is_first = name in known and list(known.values()).index(known[name]) == job.nodes.index(name)
                print(_reachable(name, known[name]) if is_first else name)
        case ["show", "job" | "jobid", *named] if set(named) <= set(own):
            print(f"JobId={job.job_id} JobName={job.slurm['job_name']}\n   Restarts={job.attempt - 1}")
            print(f"   NodeList={','.join(job.nodes)} NumNodes={len(job.nodes)} NumTasks={sum(job.tasks)}")
            print(f"   Command={job.folder.data / 'slurm_script'}")
            print(f"   WorkDir={os.environ.get('SLURM_SUBMIT_DIR')}")
        case ["requeue", named] if named in own:
            if not job.slurm["may_requeue"]:
                raise UserError("this job was submitted with --no-requeue")
            job.folder.requeue.parent.mkdir(exist_ok=True)
            job.folder.requeue.touch()
        case _:
            raise UserError(
                "within a job, gpufleet has `show hostnames`, and `show job` and `requeue` of that job"
            )
    return 0


def _reachable(name: str, address: str) -> str:
    """Return a node's name if that leads to it, or else its address, since scripts connect to these."""
    with contextlib.suppress(OSError, UnicodeError):
        if socket.gethostname().partition(".")[0] == name and address == "127.0.0.1":
            return name
        if address in (found[4][0] for found in socket.getaddrinfo(name, None)):
            return name
    return address
