"""Commands that set and operate nodes, chosen by name or by label."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gpufleet.cli.options import Json, connect, nodes_starting, segment
from gpufleet.errors import UserError

if TYPE_CHECKING:
    from gpufleet import schemas
    from gpufleet.node_calls import Which

app = typer.Typer()
_CHOOSING = {"metavar": "KEY=VALUE", "help": "Choose the nodes that have this label. It may be repeated."}
Names = Annotated[list[str] | None, typer.Argument(metavar="[NODE]...", autocompletion=nodes_starting)]
Labelled = Annotated[
    list[str] | None,
    typer.Option("--with-label", "--label", "-l", metavar=_CHOOSING["metavar"], help=_CHOOSING["help"]),
]
Every = Annotated[bool, typer.Option("--all", help="Choose every node.")]
Why = Annotated[str, typer.Option("--reason", help="Shown to everyone whose job waits.")]
Card = Annotated[int | None, typer.Option("--gpu", help="Only the card with this index.")]


def labels_in(given: list[str] | None, option: str) -> dict[str, str]:
    from pydantic import TypeAdapter, ValidationError

    from gpufleet.errors import InvalidInput
    from gpufleet.inventory.schema import Labels

    try:
        labels: dict[str, str] = TypeAdapter(Labels).validate_python(given or [])
    except ValidationError as error:
        raise InvalidInput.from_pydantic(error.errors(), option) from None
    return labels


def chosen_nodes(names: list[str] | None, labels: list[str] | None, every: bool) -> "Which":
    wanted = labels_in(labels, "--with-label")
    if sum(map(bool, (names, wanted, every))) != 1:
        raise UserError(
            "Choose the nodes in one way: by their names, by --with-label KEY=VALUE, or with --all."
        )
    return "*" if every else wanted or [name for word in names or () for name in word.split(",")]


def tell_outcomes(nodes: list["schemas.Node"], as_json: bool) -> None:
    from gpufleet.cli import output

    if as_json:
        output.print_json(nodes)
    for node in () if as_json else nodes:
        print(output.plain(node.outcome))


def _declared_cards(text: str) -> list[dict[str, str]]:
    """Read `2 x rtx-4090:24564, jetson-orin:8192:unified`."""
    cards: list[dict[str, str]] = []
    for item in () if text.strip().lower() in ("", "none") else text.split(","):
        match = re.fullmatch(r"(?:([0-9]{1,3}) ?x ?)?([^:]+)(?::([^:]+))?(:unified)?", item.strip())
        if not match:
            raise UserError(
                f"--cards: {item!r} is not TYPE:MiB; write 2xrtx-4090:24564,jetson-orin:8192:unified"
            )
        card = {"type": match[2], "memory_type": "unified" if match[4] else "discrete"}
        cards += [card | ({"vram_mb": match[3]} if match[3] else {})] * int(match[1] or 1)
    return cards


def _text(meaning: str, *names: str) -> Any:
    return typer.Option(*names, help=meaning)


@app.command("set")
def set_nodes(
    names: Names = None,
    with_labels: Annotated[
        list[str] | None,
        typer.Option("--with-label", "-l", metavar=_CHOOSING["metavar"], help=_CHOOSING["help"]),
    ] = None,
    every: Every = False,
    label: Annotated[list[str] | None, _text("Set KEY=VALUE, and keep the other labels.")] = None,
    remove_label: Annotated[list[str] | None, _text("Remove the label with this key.")] = None,
    labels: Annotated[str | None, _text("Replace all labels: room=lab2,floor=3.")] = None,
    trust_everyone: Annotated[
        bool | None, _text("Take everyone's jobs, though they run as the worker's own account.")
    ] = None,
    owner: Annotated[str | None, _text("The person whose workstation it is.")] = None,
    hours: Annotated[str | None, _text("When others may use it, such as '19:00-08:00; Sat-Sun'.")] = None,
    time_zone: Annotated[
        str | None, _text("Of the hours, such as Europe/Berlin. By default, the host's.")
    ] = None,
    slots: Annotated[str | None, _text("How many jobs at once.")] = None,
    host: Annotated[str | None, _text("Its host name or address, for reference.")] = None,
    notes: str | None = None,
    cpus: Annotated[str | None, _text("The declared CPUs.")] = None,
    ram: Annotated[str | None, _text("The declared RAM, such as 64GiB.")] = None,
    cards: Annotated[str | None, _text("The declared cards, such as 2xrtx-4090:24564,t4:15360.")] = None,
    usable_share: Annotated[str | None, _text("Of each card's memory, such as 0.9.")] = None,
    speed: Annotated[str | None, _text("Of each card. An RTX 4090 is 1.")] = None,
    gpu: Annotated[int | None, _text("Give the share or the speed to this card alone.")] = None,
    as_json: Json = False,
) -> None:
    """Change nodes' settings. The value `none` clears one. An owner may set their node's hours and zone."""
    texts = {"labels": labels, "owner": owner, "hours": hours, "time_zone": time_zone, "host": host}
    texts |= {"slots": slots, "notes": notes, "cpus": cpus, "ram_mb": ram}
    texts |= {"usable_share": usable_share, "speed": speed}
    given: dict[str, Any] = {key: "" if text == "none" else text for key, text in texts.items()}
    given |= {"add_labels": label and labels_in(label, "--label"), "remove_labels": remove_label}
    given |= {"trust_everyone": trust_everyone, "gpus": cards if cards is None else _declared_cards(cards)}
    settings = {key: value for key, value in given.items() if value is not None}
    which = chosen_nodes(names, with_labels, every)
    if not settings:
        raise UserError(
            "Say what to set, such as --label room=lab2. `gpufleet nodes set --help` lists it all."
        )
    tell_outcomes(connect().set_nodes(which, **settings, gpu=gpu), as_json)


@app.command()
def cordon(
    names: Names = None,
    *,
    reason: Why,
    gpu: Card = None,
    labels: Labelled = None,
    every: Every = False,
    as_json: Json = False,
) -> None:
    """Stop placing jobs on nodes or a card. Running ones carry on. An owner may cordon their node."""
    tell_outcomes(connect().cordon(chosen_nodes(names, labels, every), reason, gpu), as_json)


@app.command()
def uncordon(
    names: Names = None,
    gpu: Card = None,
    cards: Annotated[
        bool | None,
        _text("Bring cordoned cards back too. By default, only if the node itself is in service."),
    ] = None,
    labels: Labelled = None,
    every: Every = False,
    as_json: Json = False,
) -> None:
    """Put nodes or a card back in service. This also ends a drain or a quarantine."""
    tell_outcomes(connect().uncordon(chosen_nodes(names, labels, every), gpu, cards), as_json)


@app.command()
def drain(
    names: Names = None,
    *,
    reason: Why,
    deadline: Annotated[str, _text("From now, such as 2h.")],
    labels: Labelled = None,
    every: Every = False,
    as_json: Json = False,
) -> None:
    """Cordon nodes, and stop the jobs that are still on them at the deadline."""
    tell_outcomes(connect().drain(chosen_nodes(names, labels, every), reason, deadline), as_json)


@app.command()
def revoke(names: Names = None, labels: Labelled = None, every: Every = False, as_json: Json = False) -> None:
    """Shut nodes' workers out until they enrol again."""
    tell_outcomes(connect().revoke_nodes(chosen_nodes(names, labels, every)), as_json)


@app.command()
def declare_dead(
    names: Names = None, labels: Labelled = None, every: Every = False, as_json: Json = False
) -> None:
    """Give up on offline nodes' jobs: those with retries move, the others fail."""
    tell_outcomes(connect().declare_dead(chosen_nodes(names, labels, every)), as_json)


@app.command()
def retire(names: Names = None, labels: Labelled = None, every: Every = False, as_json: Json = False) -> None:
    """Take nodes out of the inventory, keeping their history."""
    tell_outcomes(connect().retire_nodes(chosen_nodes(names, labels, every)), as_json)


@app.command()
def remove_lost_cards(
    name: Annotated[str, typer.Argument(metavar="NODE", autocompletion=nodes_starting)], as_json: Json = False
) -> None:
    """Forget the cards that a node's driver no longer lists."""
    from gpufleet import schemas

    tell_outcomes(
        [connect().call(schemas.Node, "POST", f"/nodes/{segment(name)}/remove-lost-cards")], as_json
    )
