"""Commands for listing, comparing and using trained adapters."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.job_actions import changes_in
from gpufleet.cli.options import Json, Limit, Wait, connect

if TYPE_CHECKING:
    from gpufleet import schemas

app = typer.Typer(help="List trained adapters, and download, compare, tag, continue, merge or try them.")

AdapterId = Annotated[int, typer.Argument(metavar="ADAPTER")]


@app.callback(invoke_without_command=True)
def list_adapters(
    context: typer.Context, tag: str | None = None, limit: Limit = 50, as_json: Json = False
) -> None:
    if context.invoked_subcommand:
        return
    from gpufleet import describe
    from gpufleet.cli import output

    found = list(islice(connect().adapters(tag=tag), limit))
    if as_json:
        output.print_json(found)
    elif found:
        rows = (
            (
                a.id,
                a.name,
                a.job_id,
                a.base_model,
                a.rank,
                a.steps,
                describe.number(a.val_loss),
                " ".join(a.tags),
            )
            for a in found
        )
        output.print_table(("ID", "NAME", "JOB", "BASE MODEL", "RANK", "STEPS", "VAL LOSS", "TAGS"), rows)
    else:
        output.remark("No such adapters yet. Submit a job with `kind: adapter`.")


def _get(adapter_id: int) -> "schemas.Adapter":
    from gpufleet import schemas

    return connect().call(schemas.Adapter, "GET", f"/adapters/{adapter_id}")


@app.command()
def compare(
    adapter_ids: Annotated[list[int], typer.Argument(metavar="ADAPTER...")], as_json: Json = False
) -> None:
    """Show adapters' results side by side, with the settings in which they differ. For one, all of them."""
    from gpufleet import describe
    from gpufleet.cli import output

    found = [_get(adapter_id) for adapter_id in adapter_ids]
    if as_json:
        output.print_json(found)
    else:
        output.print_table(("", *(str(one.id) for one in found)), describe.side_by_side(found))
        for caution in describe.cautions(found):
            output.remark(caution)


@app.command()
def download(
    adapter_id: AdapterId,
    out: Annotated[Path | None, typer.Option("--out", "-o", help="[default: adapter-ADAPTER]")] = None,
) -> None:
    """Save an adapter in a folder that PEFT loads."""
    from gpufleet.cli import results

    results.download(_get(adapter_id).job_id, out=out or Path(f"adapter-{adapter_id}"))


@app.command()
def tag(
    adapter_id: AdapterId,
    tags: Annotated[list[str], typer.Argument(metavar="TAG...")],
    remove: Annotated[bool, typer.Option("--remove", help="Take them off.")] = False,
) -> None:
    """Tag an adapter. `adapters --tag TAG` finds it again."""
    had, given = set(_get(adapter_id).tags), {one.lower() for one in tags}
    wanted = sorted(had - given if remove else had | given)
    connect().request("PUT", f"/adapters/{adapter_id}/tags", json={"tags": wanted})
    print(f"Adapter {adapter_id} has {'the tags ' + ', '.join(wanted) if wanted else 'no tags'}.")


def _start(adapter_id: int, action: str, body: dict[str, Any], wait: bool, as_json: bool) -> None:
    from gpufleet import schemas
    from gpufleet.cli.submit_output import announce

    client = connect()
    job = client.call(schemas.Job, "POST", f"/adapters/{adapter_id}/{action}", json=body)
    raise typer.Exit(announce(client, job, wait, as_json))


@app.command("continue")
def continue_training(
    adapter_id: AdapterId,
    settings: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SETTING=VALUE]...",
            help="Such as steps=200 dataset=more.jsonl. An empty value removes one.",
        ),
    ] = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Train on from an adapter, into a new one."""
    from gpufleet.cli.submit_output import announce

    client = connect()
    job = client.continue_adapter(adapter_id, changes_in("SETTING", settings))
    raise typer.Exit(announce(client, job, wait, as_json))


@app.command()
def merge(adapter_id: AdapterId, wait: Wait = False, as_json: Json = False) -> None:
    """Merge an adapter into its base. The job's files are the whole model."""
    _start(adapter_id, "merge", {}, wait, as_json)


@app.command("try")
def try_prompt(adapter_id: AdapterId, prompt: str, max_new_tokens: int = 128, as_json: Json = False) -> None:
    """Have the base and the adapter each answer a prompt."""
    _start(adapter_id, "try", {"prompt": prompt, "max_new_tokens": max_new_tokens}, True, as_json)
