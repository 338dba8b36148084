"""The routes for named data sets, and their paths on the nodes."""

from typing import Annotated, Any

from django.db.models import QuerySet
from django.http import HttpRequest
from ninja import Path, Query, Router, Status
from pydantic import AfterValidator, Field

from fleet.accounts import audit
from fleet.accounts.auth import admin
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


def show_dataset(dataset: Dataset) -> schemas.Dataset:
    paths = {one.node.name if one.node else EVERY_NODE: one.path for one in dataset.paths.all()}
    return from_row(schemas.Dataset, dataset, variable=dataset_variable(dataset.name), paths=paths)


@router.get("/datasets", response=responses(schemas.Page[schemas.Dataset]))
def list_datasets(request: HttpRequest, query: Query[Paging]) -> dict[str, Any]:
    return query.page(datasets(), show_dataset)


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
        dataset, _ = Dataset.objects.update_or_create({"description": body.description}, name=name)
        dataset.paths.all().delete()
        for node, path in paths.items():
            dataset.paths.create(node=nodes.get(node), path=path)
        audit.record(by, f"Set the data set {name}: {', '.join(f'{k}={v}' for k, v in paths.items())}")
        invalidation.touch_all()
    return show_dataset(datasets().get(pk=dataset.pk))


@router.delete("/datasets/{name}", response=responses(None, 204))
def delete_dataset(request: HttpRequest, name: str) -> Status[None]:
    """Only the name goes. No file is touched."""
    by = admin(request)
    missing = f"There is no data set {name!r:.70}. `gpufleet datasets` lists them."
    find(datasets(), missing, name=name.lower()).delete()
    invalidation.touch_all()
    audit.record(by, f"Removed the data set {name}")
    return Status(204, None)
