"""Phrases about a data-parallel attempt that its log, the CLI and its page share."""

from gpufleet.schemas.parallel import AutoChoice, AutoLink, AutoOption, AutoWay, Rank
from gpufleet.units import show_bytes

_RANKS_NAMED = 8
_STATES = {"benched": "benched", "released": "given back", "hung": "hung", "lost": "lost"}


def rank_state(rank: Rank) -> str:
    """Say why a rank does not train. Return "" if it does."""
    return _STATES.get(rank.state or ("training" if rank.alive else "lost"), "")


def auto_way(way: AutoWay) -> str:
    if len(way.ranks) == 1:
        return f"rank {way.ranks[0]} alone, at {'the global batch' if way.policy == 'sync' else 'batch_size'}"
    ranks = ", ".join(map(str, way.ranks))
    who = f"ranks {ranks}" if len(way.ranks) <= _RANKS_NAMED else f"{len(way.ranks)} ranks"
    is_exact = way.policy == "sync" and way.compression == "none"
    extras = [f"anchor {way.anchor}"] * bool(way.anchor) + [way.compression] * (way.compression != "none")
    policy = "exact sync" if is_exact else f"{way.policy} with {' and '.join(extras)}"
    return f"{policy} on {who}, over the {way.backend} backend"


def auto_decision(choice: AutoChoice) -> str:
    if not choice.options:
        return f"Auto is timing the ranks, and meanwhile trains by {auto_way(choice)}."
    return f"At step {choice.step}, auto chose {auto_way(choice)}."


def auto_figures(choice: AutoChoice) -> str:
    """Say what was measured. Return "" if nothing was."""
    fastest = sorted(choice.speeds, key=lambda one: -one.samples_per_s)
    named = fastest if len(fastest) <= _RANKS_NAMED else [fastest[0], fastest[-1]]
    speeds = ", ".join(f"{one.samples_per_s:,.1f} on rank {one.rank}" for one in named)
    sums = " and ".join(_sum_over(link, choice.model_bytes) for link in choice.links if link.bytes_per_s)
    sentences = [f"Samples a second were {speeds}."] * bool(speeds)
    sentences += [f"Summing the model's {show_bytes(choice.model_bytes)} takes {sums}."] * bool(sums)
    return " ".join(sentences)


def _sum_over(link: AutoLink, size_bytes: int) -> str:
    sending_s = size_bytes / link.bytes_per_s
    # A model that is sent within the latency tells nothing of the rate.
    rate = f" ({link.bytes_per_s * 8 / 1e6:,.0f} Mbit/s)" * (sending_s > 2 * link.latency_s)
    return f"{1000 * (link.latency_s + sending_s):,.1f} ms over the {link.backend}{rate}"


def auto_forecast(option: AutoOption) -> str:
    return f"{auto_way(option)}: {option.samples_per_s:,.1f} samples a second, each worth {option.worth:.2f}"
