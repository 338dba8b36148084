"""Commands for listing, comparing and using trained adapters."""

from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.job_actions import changes_in
from gpufleet.cli.options import Json, Limit, Wait, connect
from gpufleet.cli.services import Share, UntilReady
from gpufleet.cli.sessions import IdleLimit

if TYPE_CHECKING:
    from gpufleet import schemas

app = typer.Typer(
    help="List trained adapters, and download, compare, tag, continue, merge, try, serve or push them."
)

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


@app.command()
def serve(
    adapter_ids: Annotated[list[int], typer.Argument(metavar="ADAPTER...")],
    max_length: Annotated[
        int | None, typer.Option(help="Tokens of a prompt and its answer. [default: 4096]")
    ] = None,
    max_batch: Annotated[
        int | None, typer.Option(help="Requests that it answers at once. [default: 8]")
    ] = None,
    engine: Annotated[
        str | None, typer.Option(help="transformers or vllm. [default: vllm, if it can]")
    ] = None,
    gpus: Annotated[int | None, typer.Option(help="0 or 1. [default: as they were trained]")] = None,
    vram: Annotated[str | None, typer.Option(metavar="SIZE", help="[default: estimated]")] = None,
    cpus: float | None = None,
    node: str | None = None,
    idle_limit: IdleLimit = None,
    share: Share = False,
    wait: UntilReady = True,
    as_json: Json = False,
) -> None:
    """Serve adapters at /openai/v1. Those of one base join one server, which runs only while it is used."""
    from gpufleet.cli import output
    from gpufleet.cli.submit_output import announce_services

    client = connect()
    given: dict[str, Any] = {
        "max_length": max_length,
        "max_batch": max_batch,
        "engine": engine,
        "idle_limit": idle_limit,
    }
    given |= {"gpus": gpus, "vram": vram, "cpus": cpus, "node": node, "share": "project" if share else None}
    announce_services(client, client.serve_adapters(adapter_ids, **given), wait, as_json)
    models = ", ".join(f"adapter-{one}" for one in adapter_ids)
    output.remark(f"Give an OpenAI client that as its base URL, and your token as its key. Models: {models}.")


@app.command()
def unserve(adapter_ids: Annotated[list[int], typer.Argument(metavar="ADAPTER...")]) -> None:
    """Stop serving adapters. A model server ends with its last one."""
    for adapter_id in adapter_ids:
        connect().unserve_adapter(adapter_id)
        print(f"Adapter {adapter_id} is no longer served.")


@app.command()
def push(
    adapter_id: AdapterId,
    repo: Annotated[str, typer.Argument(help="Such as my-lab/tutor.")],
    public: Annotated[bool, typer.Option("--public", help="A new repository is private otherwise.")] = False,
) -> None:
    """Upload an adapter, with its card, to the Hugging Face Hub, under your own login there."""
    print(connect().push_adapter(adapter_id, repo, private=not public))


@app.command("try")
def try_prompt(adapter_id: AdapterId, prompt: str, max_new_tokens: int = 128, as_json: Json = False) -> None:
    """Have the base and the adapter each answer a prompt."""
    _start(adapter_id, "try", {"prompt": prompt, "max_new_tokens": max_new_tokens}, True, as_json)
