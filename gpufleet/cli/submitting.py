"""Commands for submitting a job file or a command line."""

from pathlib import Path
from typing import Annotated, Any

import typer

from gpufleet.cli.job_options import DryRun, as_command, with_job_options
from gpufleet.cli.options import Json, Wait
from gpufleet.cli.sbatch import submit_script
from gpufleet.errors import UserError

app = typer.Typer()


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
@with_job_options()
def run(
    job: dict[str, Any],
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="A single quoted word runs in bash.")
    ],
    wait: Wait = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Submit one command, with no job file."""
    from gpufleet.cli.submit_output import send
    from gpufleet.spec import JobSpec

    raise typer.Exit(
        send(JobSpec.parse(job | {"command": as_command(command)}), Path(), wait, dry_run, as_json)
    )
