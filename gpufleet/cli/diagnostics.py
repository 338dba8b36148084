"""The commands, under `gpufleet nodes`, that test a node and its links, and show what was found."""

import time
from itertools import islice
from typing import TYPE_CHECKING, Annotated

import typer

from gpufleet.cli.options import Json, connect, nodes_starting
from gpufleet.errors import UserError

if TYPE_CHECKING:
    from gpufleet import schemas
    from gpufleet.client import Client

app = typer.Typer()
POLL_S = 0.25
Name = Annotated[str, typer.Argument(metavar="NODE", autocompletion=nodes_starting)]
Wait = Annotated[bool, typer.Option(help="Wait for the result, and exit 1 if it is a failure.")]
Last = Annotated[bool, typer.Option("--last", help="Start nothing, and show what was last found.")]


def _awaited(client: "Client", job: "schemas.Job") -> "schemas.Job":
    """Wait for a test's end, and say meanwhile why it waits and what it leaves out."""
    from gpufleet import schemas
    from gpufleet.cli import output

    output.remark(f"Job {job.id}: {job.name}.")
    said = ""
    while not (job := client.job(job.id)).state.ended:
        if job.placement.summary != said:
            output.remark(said := job.placement.summary)
        time.sleep(POLL_S)
    for event in client.items(schemas.Event, f"/jobs/{job.id}/events"):
        if event.kind == "notice":
            output.remark(event.text)
    return job


def _tell_queued(jobs: list["schemas.Job"], as_json: bool) -> None:
    from gpufleet.cli import output

    output.print_list(jobs, as_json, lambda job: {"JOB": job.id, "NAME": job.name}, "")


@app.command()
def selftest(
    name: Name,
    gpus: Annotated[
        list[int] | None, typer.Option("--gpu", help="Wait for this card, by its index. It may be repeated.")
    ] = None,
    only: Annotated[str, typer.Option(metavar="NAME,NAME", help="Run only these checks.")] = "",
    wait: Wait = True,
    last: Last = False,
    as_json: Json = False,
) -> None:
    """Prove training on a node's free cards, and measure their speed. It runs on a cordoned node too."""
    from gpufleet.cli import output

    client, job = connect(), None
    if not last:
        job = client.start_selftest(name, gpus=gpus or (), only=only or ())
        if not wait:
            return output.print_json(job) if as_json else _tell_queued([job], False)
        job = _awaited(client, job)
    if not (found := next(client.selftests(name, job=job.id if job else None), None)):
        how = f"{name} has had no selftest. `gpufleet nodes selftest {name}` runs one."
        raise UserError(f"Job {job.id} ended as {job.state}. {job.detail}" if job else how)
    if as_json:
        output.print_json(found)
    else:
        _print_selftest(found)
    raise typer.Exit(not found.passed)


def _print_selftest(found: "schemas.Selftest") -> None:
    from gpufleet.cli import output

    if found.checks:
        rows = ((one.name, one.device, one.result, one.detail) for one in found.checks)
        output.print_table(("CHECK", "DEVICE", "RESULT", "DETAIL"), rows)
    for card in found.cards:
        measured = f"{card.tflops or 0:.1f} TFLOP/s in {card.dtype}, which is a speed of {card.speed}"
        said = measured if card.speed else "simulated" if card.simulated else "its speed was not measured"
        print(output.plain(f"Card {card.index} ({card.type}): {said}."))
    verdict = "passed." if found.passed else f"failed. {found.problem}"
    print(output.plain(f"The selftest of {found.node} on {output.local_time(found.at)} {verdict}"))
    output.remark(f"For a bug report: gpufleet logs {found.job_id}")


@app.command()
def link_test(
    name: Name,
    peers: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PEER]...", help="By default, every other node.", autocompletion=nodes_starting
        ),
    ] = None,
    duration: Annotated[str | None, typer.Option(help="How long to send in each direction (3s).")] = None,
    timeout: Annotated[str | None, typer.Option(help="How long to try to connect (15s).")] = None,
    wait: Wait = True,
    last: Last = False,
    as_json: Json = False,
) -> None:
    """Measure the links between a node and others, as a job on several nodes would use them."""
    from gpufleet.cli import output

    client, wanted = connect(), [peer for word in peers or () for peer in word.split(",")]
    if last:
        ends, jobs = {peer.lower() for peer in wanted}, []
        every = client.link_tests(name, latest=True)
        found = [one for one in every if not ends or ends & {one.source.lower(), one.target.lower()}]
    else:
        jobs = client.start_link_tests(name, wanted, duration=duration, timeout=timeout)
        if not wait:
            return _tell_queued(jobs, as_json)
        jobs = [_awaited(client, job) for job in jobs]
        found = [one for job in jobs for one in [*islice(client.link_tests(name, job=job.id), 2)][::-1]]
    output.print_list(found, as_json, _link_row, f"There is no result for the links of {name}.")
    unreported = [job for job in jobs if job.id not in {one.job_id for one in found}]
    for job in unreported:
        output.remark(f"Job {job.id} ended as {job.state}. {job.detail}")
    raise typer.Exit(bool(unreported) or any(one.failure for one in found))


def _link_row(one: "schemas.LinkTest") -> dict[str, object]:
    from gpufleet.cli import output

    return {
        "FROM": one.source,
        "TO": one.target,
        "ADDRESS": one.address + f" ({one.interface})" * bool(one.interface),
        "WHEN": output.local_time(one.at),
        "RESULT": one.result,
        "MEASURED": one.figures,
        "NOTE": one.problem or one.warning,
    }
