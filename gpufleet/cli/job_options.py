"""The options that describe a job, which `run`, `shell`, `notebook` and `service` share."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from gpufleet.cli.local_programs import pairs
from gpufleet.moments import read_moment

DryRun = Annotated[bool, typer.Option("--dry-run", help="Show where and when it would run; submit nothing.")]
Text = str | None
NOT_FOR_SESSIONS = ("sweep", "goal", "max_parallel", "nodes", "silence_limit")
Command = Callable[..., None]


def as_command(words: list[str]) -> list[str] | str:
    """Return a command as a job has it. A single word with a space in it is a script for bash."""
    return words[0] if len(words) == 1 and " " in words[0] else words


def with_job_options(without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Give a command the options of `_job`, in place of its first parameter, which gets the job's keys."""

    def decorate(command: Command) -> Command:
        shared = [one for one in inspect.signature(_job).parameters.values() if one.name not in without]
        own = list(inspect.signature(command).parameters.values())[1:]

        @wraps(command)
        def with_options(**given: Any) -> None:
            command(_job(**{one.name: given.pop(one.name) for one in shared}), **given)

        parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in (*own, *shared)]
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        with_options.__annotations__ = {one.name: one.annotation for one in parameters}
        return with_options

    return decorate


def _job(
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
    start_at: Annotated[Text, typer.Option(metavar="TIME", help="Such as 18:00, or +2h.")] = None,
    wait_for_hardware: Annotated[
        bool, typer.Option("--wait-for-hardware", help="Queue it even if no node fits.")
    ] = False,
) -> dict[str, Any]:
    from gpufleet.sweeps import typed_grid

    return {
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
        "start_at": read_moment(start_at).isoformat() if start_at else None,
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
