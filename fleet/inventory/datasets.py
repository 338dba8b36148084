"""Named data sets: where each lies on each node."""

from collections import defaultdict

from fleet.core import sql
from fleet.inventory.models import Dataset, DatasetPath, Node
from gpufleet.errors import InvalidInput


def names_by_node() -> dict[int | None, set[str]]:
    """Under None, those that every node has."""
    found: dict[int | None, set[str]] = defaultdict(set)
    paths = sql.values(DatasetPath, "node", "dataset")
    named = sql.by_pk(Dataset, (dataset for _, dataset in paths))
    for node_id, dataset in paths:
        if dataset in named:
            found[node_id].add(named[dataset].name)
    return found


def check_known(names: list[str]) -> None:
    known = list(Dataset.objects.values_list("name", flat=True)) if names else []
    if unknown := next((name for name in names if name not in known), None):
        there = (
            f"there are: {', '.join(known[:20])}"
            if known
            else "an admin adds one with `gpufleet datasets set`"
        )
        raise InvalidInput(("datasets", f"there is no data set {unknown}; {there}"))


def paths_on(node: Node, names: list[str]) -> dict[str, str]:
    """The node's own path for each, or else the one that holds everywhere."""
    if not names:
        return {}
    found = DatasetPath.objects.filter(dataset__name__in=names).values_list("dataset__name", "node", "path")
    known: dict[tuple[str, int | None], str] = {(name, node_id): path for name, node_id, path in found}
    paths = {name: known.get((name, node.pk)) or known.get((name, None), "") for name in names}
    if gone := next((name for name, path in paths.items() if not path), None):
        raise InvalidInput(("datasets", f"{gone} has been taken off {node}; ask an admin where it is now"))
    return paths
