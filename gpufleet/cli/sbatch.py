"""The command that submits a Slurm batch script."""

import os
import shlex
import sys
from pathlib import Path

import typer

from gpufleet.errors import UserError
from gpufleet.slurm import options as slurm_options

app = typer.Typer()
_OWN = {"json": "", "dry-run": "", "environment": "=", "secret": "=", "dataset": "=", "set": "=", "help": ""}
_TABLE = " ".join([slurm_options.SBATCH, "h,help", *(name + takes for name, takes in _OWN.items())])
_TAKING = {entry.rpartition(",")[2] for entry in _TABLE.split()}


class _Unparsed(typer.core.TyperCommand):
    """Leaves the words to be read as Slurm reads them."""

    def parse_args(self, context: typer.Context, words: list[str]) -> list[str]:  # type: ignore[override]
        context.args = list(words)
        return context.args


@app.command(cls=_Unparsed, options_metavar="[OPTIONS] SCRIPT [ARGS]...")
def sbatch(context: typer.Context) -> None:
    """Submit a Slurm batch script, with the current folder frozen.

    It takes the options of Slurm's sbatch, before the script or in its #SBATCH lines, and also these:

    \b
      --json               Print the job, or an array's sweep.
      --dry-run            Show where and when it would run; submit nothing.
      --environment NAME   Such as uv.lock, environment.yml or conda:NAME.
      --secret NAME        Repeatable.
      --dataset NAME       Repeatable.
      --set KEY=VALUE      Any key of a job, such as resources.vram=8GiB. Repeatable.
    """
    pairs, rest = slurm_options.parse(context.args, _TABLE)
    if "help" in dict(pairs):
        print(context.get_help())
        return
    raise typer.Exit(submit_script(pairs, rest))


def submit_script(pairs: list[tuple[str, str]], rest: list[str]) -> int:
    """Submit the script that `rest` names, with these options. Return the status to exit with."""
    from gpufleet.cli import following, output
    from gpufleet.cli.job_actions import changes_in
    from gpufleet.cli.options import connect
    from gpufleet.cli.submit_output import send
    from gpufleet.slurm.script import read
    from gpufleet.slurm.submitting import job_for, read_script, unsent_inputs

    client, given = connect(), dict(pairs)
    if "wrap" in given and rest:
        raise UserError(
            f"--wrap takes the place of a script. Quote its whole command, with {shlex.join(rest):.60}."
        )
    if "wrap" in given:
        name, text = "wrap", f"#!/bin/sh\n{given['wrap']}\n"
    elif rest or not sys.stdin.isatty():
        name, text = (
            (Path(rest[0]).name if rest else "sbatch"),
            read_script(Path(rest[0] if rest else "/dev/stdin")),
        )
    else:
        raise UserError("Name a script, as in `gpufleet sbatch train.sbatch`.")
    theirs = [(key, value) for key, value in pairs if key not in (*_OWN, "wrap")]
    changes = changes_in("--set", [value for key, value in pairs if key == "set"])
    changes |= {
        f"{key}s": named for key in ("secret", "dataset") if (named := [v for k, v in pairs if k == key])
    }
    changes |= {"environment": given["environment"]} if "environment" in given else {}
    words = [f"--{key}={value}" if value or f"{key}=" in _TAKING else f"--{key}" for key, value in theirs]
    spec, remarks = job_for(client, text, name, words, rest[1:], changes, os.environ)
    options, as_json = read(text, theirs).options, "json" in given
    for remark in [*remarks, *unsent_inputs(spec, Path())]:
        output.remark(remark)
    if "dry-run" in given or "test-only" in options:
        return send(spec, Path(), False, True, as_json)
    assert spec.slurm
    for remark in spec.slurm.remarks:
        output.remark(remark)
    sweep = client.submit_sweep(spec) if spec.sweep else None
    ids = sweep.job_ids if sweep else [client.submit(spec).id]
    if not as_json and "quiet" not in options:
        print(ids[0] if "parsable" in options else f"Submitted batch job {ids[0]}", flush=True)
    if not options.keys() & {"quiet", "parsable"}:
        output.remark(f"{client.connection.url}/{f'sweeps/{sweep.id}' if sweep else f'jobs/{ids[0]}'}")
    ended = following.wait_for_all(client, ids, float("inf")) if "wait" in options else []
    if as_json:
        output.print_json(client.sweep(sweep.id) if sweep else client.job(ids[0]))
    return max(map(following.exit_status, ended), default=0)
