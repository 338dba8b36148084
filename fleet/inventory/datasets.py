"""Named data sets: where each lies on each node."""

from collections import defaultdict

from fleet.core import sql
from fleet.core.errors import check_names
from fleet.inventory import invalidation
from fleet.inventory.models import Dataset, DatasetPath, Node
from gpufleet.errors import InvalidInput


def names_by_node() -> dict[int | None, set[str]]:
    """Return the names of each node's data sets. Under None are those that every node has."""
    found: dict[int | None, set[str]] = defaultdict(set)
    for node_id, name in sql.values(DatasetPath, "node", "dataset__name"):
        found[node_id].add(name)
    return found


@invalidation.once_per_revision
def paths_to_check(node: Node) -> list[str]:
    """Return the paths of data sets that the node's worker should look for."""
    rows = sql.values(DatasetPath, "dataset", "node", "path")
    everywhere = {dataset: path for dataset, node_id, path in rows if node_id is None}
    own = {dataset: path for dataset, node_id, path in rows if node_id == node.pk}
    return sorted(set((everywhere | own).values()))


def check_known(names: list[str]) -> None:
    check_names(names, Dataset.objects.all(), "datasets", "data set", "gpufleet datasets set")


def paths_on(node: Node, names: list[str]) -> dict[str, str]:
    """Return each data set's path on the node: its own, or else the one that holds everywhere."""
    if not names:
        return {}
    found = DatasetPath.objects.filter(dataset__name__in=names).values_list("dataset__name", "node", "path")
    known: dict[tuple[str, int | None], str] = {(name, node_id): path for name, node_id, path in found}
    paths = {name: known.get((name, node.pk)) or known.get((name, None), "") for name in names}
    if gone := next((name for name, path in paths.items() if not path), None):
        raise InvalidInput(("datasets", f"{gone} has been taken off {node}; ask an admin where it is now"))
    return paths
