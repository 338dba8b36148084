"""The routes for named data sets, and their paths on the nodes."""

from typing import Annotated, Any

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Path, Query, Router, Status
from pydantic import AfterValidator, Field

from fleet.accounts import audit
from fleet.accounts.auth import admin
from fleet.api import replacing
from fleet.core import changes
from fleet.core.errors import Refusal, find
from fleet.core.locking import exclusive
from fleet.core.pagination import Paging, responses
from fleet.inventory import invalidation
from fleet.inventory.models import Dataset, Node
from fleet.serializers import from_row
from gpufleet import schemas
from gpufleet.errors import InvalidInput
from gpufleet.fields import DatasetName, Line, Strict, Text
from gpufleet.spec import dataset_variable

router = Router(tags=["data sets"])

EVERY_NODE = "*"


def _absolute(path: str) -> str:
    if not (path.startswith("/") and path.isprintable()):
        raise ValueError(f"{path!r:.60} is not an absolute path; write one such as /data/imagenet")
    return path


class Places(Strict):
    paths: dict[Line, Annotated[Text, Field(max_length=1000), AfterValidator(_absolute)]] = Field(
        min_length=1, max_length=2000, description=f"By node. {EVERY_NODE} stands for every other node."
    )
    description: Line = ""


def datasets() -> QuerySet[Dataset]:
    return Dataset.objects.prefetch_related("paths__node")


def paths_found() -> dict[str, dict[str, bool]]:
    """Return, by node, the paths that its worker has looked for, and whether each is there."""
    nodes = Node.objects.filter(retired_at=None).order_by("name")
    return {name: found or {} for name, found in nodes.values_list("name", "facts__data_paths")}


def _paths_of(dataset: Dataset) -> dict[str, str]:
    return {one.node.name if one.node else EVERY_NODE: one.path for one in dataset.paths.all()}


def show_dataset(dataset: Dataset, found: dict[str, dict[str, bool]]) -> schemas.Dataset:
    paths = _paths_of(dataset)
    has = {
        node: told.get(path)
        for node, told in found.items()
        if (path := paths.get(node, paths.get(EVERY_NODE)))
    }
    missing, unchecked = ([node for node in has if has[node] is answer] for answer in (False, None))
    return from_row(
        schemas.Dataset,
        dataset,
        variable=dataset_variable(dataset.name),
        paths=paths,
        missing_on=missing,
        unchecked_on=unchecked,
        warning=_warning(dataset.name, missing, any(has.values())),
    )


def _warning(name: str, missing: list[str], is_somewhere: bool) -> str:
    if not missing:
        return "" if is_somewhere else f"No host has found {name} at its path yet, so the path is unchecked."
    where = ", ".join(missing[:5]) + f" and {len(missing) - 5} more" * (len(missing) > 5)
    cause = f"The path of {name} does not exist on {where}" + (
        "" if is_somewhere else ", and no host has found it"
    )
    return f"{cause}. A job that is sent there fails. Correct the path, or copy the data there."


@router.get("/datasets", response=responses(schemas.Page[schemas.Dataset]))
def list_datasets(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    found = paths_found()
    return query.page(datasets(), lambda row: show_dataset(row, found))


@router.put("/datasets/{name}", response=responses(schemas.Dataset))
def set_dataset(request: HttpRequest, name: Path[DatasetName], body: Places) -> schemas.Dataset:
    """Replaces all of its paths. A job that names it goes only to a node that has one."""
    by = admin(request)
    nodes: dict[str, Node | None] = {node.name.lower(): node for node in Node.objects.all()}
    paths = {node.lower(): path for node, path in body.paths.items()}
    if unknown := sorted(paths.keys() - nodes.keys() - {EVERY_NODE}):
        raise InvalidInput(("paths", f"there is no node {unknown[0]}; `gpufleet nodes` lists them"))
    with exclusive():
        for other in Dataset.objects.exclude(name=name):
            if dataset_variable(other.name) == dataset_variable(name):
                raise Refusal(f"name: would have the same variable as {other}; choose another")
        old = datasets().filter(name=name).first()
        before = {"paths": _paths_of(old), "description": old.description} if old else {}
        at = changes.in_words(before.get("paths"))
        replacing.check_is_wanted(request, bool(old), f"a data set {name}, at {at}")
        dataset, _ = Dataset.objects.update_or_create({"description": body.description}, name=name)
        dataset.paths.all().delete()
        for node, path in paths.items():
            dataset.paths.create(node=nodes.get(node), path=path)
        after = {"paths": _paths_of(dataset), "description": dataset.description}
        said = changes.between(before, after) if old else changes.listed(after)
        audit.record(by, f"Set the data set {name}: {said or 'as it was'}")
        invalidation.touch_all()
    return show_dataset(dataset, paths_found())


@router.delete("/datasets/{name}", response=responses(None, 204))
def delete_dataset(request: HttpRequest, name: str) -> Status[None]:
    """Only the name goes. No file is touched."""
    by = admin(request)
    missing = f"There is no data set {name!r:.70}. `gpufleet datasets` lists them."
    find(datasets(), missing, name=name.lower()).delete()
    invalidation.touch_all()
    audit.record(by, f"Removed the data set {name}")
    return Status(204, None)
