"""Commands for submitting a job file or a command line."""

from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.local_programs import pairs
from gpufleet.cli.options import Json, Wait
from gpufleet.cli.sbatch import submit_script
from gpufleet.errors import UserError

app = typer.Typer()
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show where and when it would run; submit nothing.")]
Text = str | None


@app.command()
def submit(
    file: Annotated[Path, typer.Argument(help="A job in YAML or JSON, or a Slurm script.")],
    wait: Wait = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Submit a job file, uploading its code folder, local data and chat template."""
    from gpufleet.cli.submit_output import send
    from gpufleet.jobfile import read_job_file
    from gpufleet.slurm.script import has_directives
    from gpufleet.slurm.submitting import read_script

    try:
        spec = read_job_file(file)
    except UserError:
        text = read_script(file) if file.is_file() and file.suffix not in (".yaml", ".yml", ".json") else ""
        if not (text.startswith("#!") or has_directives(text)):
            raise
        flags = {"wait": wait, "dry-run": dry_run, "json": as_json}
        raise typer.Exit(submit_script([(name, "") for name in flags if flags[name]], [str(file)])) from None
    raise typer.Exit(send(spec, file.parent, wait, dry_run, as_json))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A single quoted word runs in bash.")
    ],
    name: Text = None,
    project: Text = None,
    code: Annotated[Text, typer.Option(metavar="DIR", help="Send this folder, and run in it.")] = None,
    workdir: Annotated[Text, typer.Option(metavar="DIR", help="Run in this folder on the hosts.")] = None,
    outputs: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="Keep only these files of its folder; '' keeps none. Repeatable."
        ),
    ] = None,
    resume_workdir: Annotated[
        bool,
        typer.Option("--resume-workdir", help="What it wrote in its folder comes back in a new attempt."),
    ] = False,
    env: Annotated[
        list[str] | None, typer.Option("--env", "-e", metavar="NAME=VALUE", help="Repeatable.")
    ] = None,
    environment: Annotated[
        Text, typer.Option(help="A file such as uv.lock, /path/to/venv, conda:NAME or image:NAME.")
    ] = None,
    setup: Annotated[list[str] | None, typer.Option(metavar="LINE", help="Runs first. Repeatable.")] = None,
    secret: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    dataset: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Repeatable.")] = None,
    sweep: Annotated[
        list[str] | None, typer.Option(metavar="KEY=A,B", help="Values for {KEY} in the command. Repeatable.")
    ] = None,
    goal: Annotated[Text, typer.Option(metavar="METRIC=max|min", help="What ranks a sweep.")] = None,
    max_parallel: Annotated[int | None, typer.Option(help="How many of a sweep's jobs run at once.")] = None,
    notify: Annotated[Text, typer.Option(metavar="DESTINATION,...")] = None,
    gpus: Annotated[int | None, typer.Option(help="Per node; whole cards unless --vram is given.")] = None,
    vram: Annotated[
        Text, typer.Option(metavar="SIZE", help="A share of each card, such as 8GiB, or auto.")
    ] = None,
    gpu_types: Annotated[Text, typer.Option("--gpu-types", "--gpu-type", help="Such as h100,a100.")] = None,
    cpus: float | None = None,
    ram: Annotated[Text, typer.Option(metavar="SIZE")] = None,
    nodes: int | None = None,
    node: Annotated[Text, typer.Option(help="Run on this node.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(metavar="NODE,...", help="Keep off these.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="The node must have it. Repeatable.")
    ] = None,
    priority: Annotated[int | None, typer.Option(help="0 to 100; higher first. [default: 50]")] = None,
    preemptible: Annotated[
        bool, typer.Option("--preemptible", help="An urgent job may stop and requeue it.")
    ] = False,
    retries: int | None = None,
    time_limit: Annotated[Text, typer.Option(help="Such as 2h.")] = None,
    silence_limit: Annotated[Text, typer.Option(help="Stop it after this long without output.")] = None,
    grace: Annotated[Text, typer.Option(help="Between SIGTERM and SIGKILL. [default: 30s]")] = None,
    after: Annotated[
        list[int] | None, typer.Option(metavar="JOB", help="Wait for it to succeed. Repeatable.")
    ] = None,
    after_any: Annotated[
        list[int] | None, typer.Option(metavar="JOB", help="Wait for it to end, in any way. Repeatable.")
    ] = None,
    start_at: Annotated[Text, typer.Option(metavar="TIME", help="Such as 2030-01-31T18:00+01:00.")] = None,
    wait_for_hardware: Annotated[
        bool, typer.Option("--wait-for-hardware", help="Queue it even if no node fits.")
    ] = False,
    wait: Wait = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Submit one command, with no job file."""
    from gpufleet.cli.submit_output import send
    from gpufleet.spec import JobSpec
    from gpufleet.sweeps import typed_grid

    job = {
        "command": command[0] if len(command) == 1 and " " in command[0] else command,
        "name": name,
        "project": project,
        "code": code,
        "environment": environment,
        "setup": setup or None,
        "secrets": secret,
        "datasets": dataset,
        "sweep": typed_grid(sweep, "--sweep") if sweep else None,
        "goal": goal,
        "max_parallel": max_parallel,
        "notify": notify,
        "after": after,
        "after_any": after_any,
        "start_at": start_at,
        "priority": priority,
        "retries": retries,
        "time_limit": time_limit,
        "silence_limit": silence_limit,
        "grace": grace,
        "workdir": workdir and str(Path(workdir).absolute()),
        "outputs": list(filter(None, outputs)) if outputs else None,
        "resume_workdir": resume_workdir or None,
        "env": pairs("--env", env) if env else None,
        "preemptible": preemptible or None,
        "wait_for_hardware": wait_for_hardware or None,
        "resources": {
            "gpus": gpus,
            "vram": vram,
            "gpu_types": gpu_types,
            "cpus": cpus,
            "ram": ram,
            "nodes": nodes,
            "node": node,
            "exclude": ",".join(exclude) if exclude else None,
            "labels": pairs("--label", label) if label else None,
        },
    }
    raise typer.Exit(send(JobSpec.parse(job), Path(), wait, dry_run, as_json))
