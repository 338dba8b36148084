"""Formatting of sizes, counts and requests for explanations."""

from collections.abc import Sequence

from ..model import HAS, Allocation, Labels, Node, Request


def size(mb: float) -> str:
    """Format a size, never rounding up, so that asking for a quoted size always works."""
    whole_mb = max(int(mb), 0)
    return f"{whole_mb / 1024:g} GiB" if whole_mb and whole_mb % 512 == 0 else f"{whole_mb:,} MiB"


def reading(mb: float) -> str:
    """Format a live reading coarsely, so that its jitter seldom changes a sentence."""
    step = 1024 if mb >= 4096 else 256
    return f"about {size(round(mb / step) * step)}" if mb >= 128 else "under 128 MiB"


def count(number: float, noun: str) -> str:
    return f"{round(number, 2):,g} {noun}{'' if number == 1 else 's'}"


def listed(names: Sequence[str], most: int = 4) -> str:
    """Join names as "a, b and c", counting those beyond `most`."""
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def label_list(given: Labels) -> list[str]:
    """Return the labels as sorted "key=value" texts, without those whose value is `HAS`."""
    return sorted(f"{key}={value}" for key, value in given.items() if value != HAS)


def missing_features(request: Request, had: Labels | None = None) -> str:
    """List what the request needs on a node (its `HAS` labels), less what is `had`."""
    return listed(sorted(k for k, value in request.labels.items() if value == HAS and k not in (had or ())))


def why_lacking(request: Request, node: Node) -> str:
    """Say why a node lacks what the request needs, as far as that is known."""
    return "; ".join(why for what, why in node.why_lacking.items() if what in request.labels)


def describe_node(request: Request) -> str:
    named, needed = ", ".join(label_list(request.labels)), missing_features(request)
    besides = f" besides {listed(list(request.exclude))}" if request.exclude else ""
    return "node" + besides + f" labelled {named}" * bool(named) + f" with {needed}" * bool(needed)


def describe_cards(request: Request) -> str:
    noun = f"{' or '.join(request.gpu_types)} card".strip()
    if request.gpu_fraction is not None and request.gpu_fraction < 1:
        return f"{request.gpu_fraction:.0%} of {count(request.gpus, noun)}"
    if request.vram_mb is None:
        return count(request.gpus, f"whole {noun}")
    if request.exclusive:
        return f"{count(request.gpus, f'whole {noun}')} of at least {size(request.vram_mb)}"
    return f"{size(request.vram_mb)} of VRAM on {'each of ' * (request.gpus > 1)}{count(request.gpus, noun)}"


def describe_place(allocations: Sequence[Allocation]) -> str:
    """Name a job's nodes, and its cards if it has one node: "ash, cards 0 and 1"."""
    cards = [str(use.index) for use in allocations[0].cards] if len(allocations) == 1 else []
    on_node = f", card{'s' * (len(cards) > 1)} {listed(cards, 8)}" if cards else ""
    return listed([part.node for part in allocations]) + on_node


def describe_request(request: Request) -> str:
    """Describe a request, such as "3 nodes, each with 2 whole cards, 8 CPUs and 16 GiB of RAM"."""
    parts = [describe_cards(request)] if request.gpus else []
    parts.append(count(request.cpus, "CPU"))
    if request.ram_mb:
        parts.append(f"{size(request.ram_mb)} of RAM")
    if request.nodes > 1:
        return f"{request.nodes} nodes, each with {listed(parts)}"
    return listed(parts) + (f" on {request.node}" if request.node else "")
