"""Submitting or previewing a job, and printing the outcome."""

import sys
from pathlib import Path

from gpufleet import describe, schemas
from gpufleet.cli import following, holds, output, sessions
from gpufleet.cli.options import connect
from gpufleet.client import Client
from gpufleet.spec import JobSpec
from gpufleet.states import JobState


def send(spec: JobSpec, base: Path, wait: bool, dry_run: bool, as_json: bool) -> int:
    """Submit or preview a job whose paths are relative to `base`. Return the status to exit with."""
    client = connect()
    if dry_run:
        preview = client.preview(spec, base=base)
        if as_json:
            output.print_json(preview)
        else:
            output.print_placement(preview.placement, preview.eta)
            if ways := [("chosen" * one.chosen, one.summary, one.figures) for one in preview.layouts]:
                output.print_table(("", "ITS BASE", "MEMORY AND TIME"), ways)
        for note in [*preview.notes, "This was a dry run: nothing was submitted."]:
            output.remark(note)
        return 0
    if spec.sweep:
        sweep = client.submit_sweep(spec, base=base)
        _tell_of_new_project(client, sweep.job_ids[0], spec, wait=False)
        if spec.adapter and (first := client.job(sweep.job_ids[0])).on_cpu:
            output.remark(describe.on_cpu(first.spec))
        return _announce_sweep(client, sweep, wait, as_json)
    job = client.submit(spec, base=base)
    _tell_of_new_project(client, job.id, spec, wait)
    return announce(client, job, wait, as_json)


def _tell_of_new_project(client: Client, job_id: int, spec: JobSpec, wait: bool) -> None:
    """Say if the job has made its project, which may be a typing error. A followed job's events say so."""
    if "project" in spec.model_fields_set and not wait:
        for event in client.items(schemas.Event, f"/jobs/{job_id}/events"):
            if event.text.startswith(f"Project {spec.project} is new"):
                output.remark(event.text)


def announce(client: Client, job: schemas.Job, wait: bool, as_json: bool) -> int:
    if job.kind == "hold":
        return holds.announce(client, job, wait, as_json)
    if job.service:
        return announce_services(client, [job], wait, as_json)
    submitted = f"Submitted job {job.id}: {client.connection.url}/jobs/{job.id}"
    output.remark(submitted) if wait or as_json else print(submitted)
    if job.kind == "shell" and wait and not as_json:
        return sessions.enter_new_shell(client, job)
    if job.on_cpu and not wait:  # Following it prints its events, which say so.
        output.remark(describe.on_cpu(job.spec))
    if wait:
        job = following.Follower(client, job.id, (sys.stderr if as_json else sys.stdout).buffer).follow()
        if job.adapter_id:
            output.remark(f"Adapter {job.adapter_id} is registered. `gpufleet download {job.id}` fetches it.")
    if as_json:
        output.print_json(job)
    return following.exit_status(job) if wait else 0


def announce_services(client: Client, jobs: list[schemas.Job], wait: bool, as_json: bool) -> int:
    """Report jobs that listen on a port. Once they are ready, their addresses go to standard output."""
    for job in jobs:
        how = "Served by" if job.kind == "model_server" else "Submitted"
        submitted = f"{how} job {job.id}: {client.connection.url}/jobs/{job.id}"
        output.remark(submitted) if wait or as_json else print(submitted)
    try:
        jobs = [following.until_running(client, job.id) for job in jobs] if wait else jobs
    except KeyboardInterrupt:
        output.remark(f"It goes on. `gpufleet cancel {' '.join(str(job.id) for job in jobs)}` stops it.")
        raise
    if as_json:
        output.print_json(jobs[0] if len(jobs) == 1 else jobs)
    elif wait:
        print(
            *{
                job.service.url or f"`gpufleet forward {job.id} 8888` reaches it."
                for job in jobs
                if job.service
            }
        )
    return 0


def _announce_sweep(client: Client, sweep: schemas.Sweep, wait: bool, as_json: bool) -> int:
    jobs = f"jobs {sweep.job_ids[0]} to {sweep.job_ids[-1]}"
    submitted = f"Submitted sweep {sweep.id}, {jobs}: {client.connection.url}/sweeps/{sweep.id}"
    output.remark(submitted) if wait or as_json else print(submitted)
    if wait:
        sweep = following.follow_sweep(client, sweep)
    if as_json:
        output.print_json(sweep)
    elif wait:
        output.print_leaderboard(sweep)
    return int(wait and set(sweep.counts) != {JobState.SUCCEEDED})
