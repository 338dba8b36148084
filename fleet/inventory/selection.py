"""Finding nodes by name or by label."""

from collections.abc import Mapping

from django.http import Http404
from pydantic import TypeAdapter, ValidationError

from fleet.core.errors import find
from fleet.inventory.models import Node
from gpufleet.errors import InvalidInput
from gpufleet.inventory.changes import NodeSelection
from gpufleet.inventory.schema import Labels, labels_text

_LABELS: TypeAdapter[dict[str, str]] = TypeAdapter(Labels)
_LABELS_LISTED = 12


def node_named(name: str) -> Node:
    missing = f"There is no node {name!r:.70}. `gpufleet nodes` lists them."
    return find(Node.objects.all(), missing, name__iexact=name)


def parsed_labels(text: str) -> dict[str, str]:
    """Read the labels that a list is filtered by."""
    try:
        return _LABELS.validate_python(text)
    except ValidationError as error:
        raise InvalidInput.from_pydantic(error.errors(), "label") from None


def has_labels(labels: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    return wanted.items() <= labels.items()


def ids_with(wanted: Mapping[str, str]) -> list[int]:
    # Not in SQL, where a key such as `0` or `a__b` would be read as a path.
    listed = Node.objects.filter(retired_at=None).values_list("pk", "labels")
    return [pk for pk, labels in listed if has_labels(labels, wanted)]


def selected(selection: NodeSelection) -> list[Node]:
    """Return the chosen nodes, or raise a 404 if one is unknown or none matches."""
    if selection.nodes:
        return list(dict.fromkeys(map(node_named, selection.nodes)))
    if found := list(Node.objects.filter(pk__in=ids_with(selection.with_labels))):
        return found
    if selection.all:
        raise Http404("The fleet has no nodes yet. `gpufleet nodes add` adds one.")
    in_use = labels_in_use()
    more = ", and more" * (len(in_use) > _LABELS_LISTED)
    known = f"The labels in use are {', '.join(in_use[:_LABELS_LISTED])}{more}" if in_use else "None has any"
    raise Http404(f"No node is labelled {labels_text(selection.with_labels)}, so nothing was done. {known}.")


def labels_in_use() -> list[str]:
    every = Node.objects.filter(retired_at=None).values_list("labels", flat=True)
    return sorted({labels_text({key: value}) for labels in every for key, value in labels.items()})
