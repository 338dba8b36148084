"""A batch script's partition, constraint and lists of nodes, in terms of this fleet's labels and cards."""

import re
from collections.abc import Sequence
from typing import Any

import scheduler
from gpufleet.slurm.options import Options
from gpufleet.slurm.values import hosts, refusal

OPTIONS = ("partition", "constraint", "nodelist", "exclude")
PARTITION = "partition"
_Nodes = Sequence[scheduler.Node]


def narrow(resources: dict[str, Any], options: Options, nodes: _Nodes) -> list[str]:
    """Add labels, card types, a pin and exclusions to `resources`. Return remarks on what has no effect."""
    remarks = _partition(resources, options[PARTITION], nodes) if options.get(PARTITION) else []
    for term in re.split("[&,]", options["constraint"]) if options.get("constraint") else ():
        _feature(resources, term.strip("[]() "), nodes, options["constraint"])
    excluded = hosts(options.get("exclude", ""))
    if listed := hosts(options.get("nodelist", "")):
        known = {node.name.lower() for node in nodes}
        if unknown := [name for name in listed if name.lower() not in known]:
            raise refusal(
                "nodelist", options["nodelist"], f"there is no node {unknown[0]}; `gpufleet nodes` lists them"
            )
        if len(listed) < resources["nodes"]:
            raise refusal(
                "nodelist", options["nodelist"], f"name all {resources['nodes']} of the job's nodes, or none"
            )
        if len(listed) == 1:
            resources["node"] = listed[0]
        else:
            excluded += [node.name for node in nodes if node.name.lower() not in map(str.lower, listed)]
    resources["exclude"] = excluded or None
    return remarks


def _partition(resources: dict[str, Any], given: str, nodes: _Nodes) -> list[str]:
    known = sorted({node.labels[PARTITION] for node in nodes if PARTITION in node.labels})
    if not known:
        return [
            f"--partition={given:.60} has no effect: no node has a label named partition, so any may take it."
        ]
    if not (found := [name for name in given.split(",") if name in known]):
        raise refusal(PARTITION, given, f"no node has that label; the partitions are {', '.join(known)}")
    resources.setdefault("labels", {})[PARTITION] = found[0]
    return [f"--partition={given:.60}: it waits for {found[0]} alone."] * (len(found) > 1)


def _feature(resources: dict[str, Any], term: str, nodes: _Nodes, given: str) -> None:
    """Ask for one feature, or one of several: a type of card, or the name or value of a label."""
    choices, types = term.split("|"), {card.type for node in nodes for card in node.cards}
    labels = sorted({pair for node in nodes for pair in node.labels.items() if pair[1] != scheduler.HAS})
    labelled = [
        (key, value)
        for key, value in labels
        if value in choices
        or f"{key}={value}" in choices
        or (key in choices and value.lower() in ("", "1", "true", "yes"))
    ]
    of_cards = [one for one in choices if any(scheduler.type_matches(kind, [one]) for kind in types)]
    if of_cards and resources["gpus"] and len(of_cards) >= len(labelled):
        if resources.setdefault("gpu_types", of_cards) != of_cards:
            both = [
                f"{asked}-{one}" if asked != one else one
                for asked in resources["gpu_types"]
                for one in of_cards
            ]
            resources["gpu_types"] = both
    elif len(labelled) == 1 and resources.setdefault("labels", {}).setdefault(*labelled[0]) == labelled[0][1]:
        return
    elif labelled:
        raise refusal("constraint", given, f"{term} could be several labels; write one, as KEY=VALUE")
    else:
        known = ", ".join([*(f"{key}={value}" for key, value in labels), *sorted(types)][:20]) or "none"
        raise refusal(
            "constraint", given, f"no label, or card that it asks for, is {term:.60}; the fleet has {known}"
        )
