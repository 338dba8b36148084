"""The routes that start selftests and link tests, and give their results."""

from typing import Annotated, Any

from django.http import HttpRequest
from ninja import Query, Router, Status
from pydantic import Field

from fleet.accounts.auth import admin
from fleet.api.jobs import get_job
from fleet.cluster import reservations
from fleet.cluster.node_cache import load_fleet
from fleet.core.pagination import Paging, responses
from fleet.diagnostics import kind, links, selftests
from fleet.inventory.models import Node
from fleet.inventory.selection import node_named
from gpufleet import schemas
from gpufleet.diagnostics_spec import LinkTestOptions, SelftestOptions
from gpufleet.errors import InvalidInput
from gpufleet.fields import AS_LIST, MAX_ID, Slug

router = Router(tags=["nodes"])
MOST_PEERS = 64


class LinkTestRequest(LinkTestOptions):
    peers: Annotated[list[Slug], AS_LIST] = Field(
        [], max_length=MOST_PEERS, description="By default, every other node that can be tested."
    )


class ResultPaging(Paging):
    job: int | None = Field(None, ge=1, le=MAX_ID, description="Only the results of this job.")

    @property
    def filters(self) -> dict[str, int]:
        return {"job": self.job} if self.job else {}


class LinkPaging(ResultPaging):
    latest: bool = Field(False, description="Only the latest result for each peer and direction.")


_ALL_CHECKS, _ALL_PEERS = SelftestOptions(), LinkTestRequest()


@router.post("/nodes/{name}/selftests", response=responses(schemas.Job, 201))
def start_selftest(
    request: HttpRequest, name: str, body: SelftestOptions = _ALL_CHECKS
) -> Status[schemas.Job]:
    """Queue a selftest. It takes only free cards, and also runs on a node that is out of service."""
    by, options = admin(request), body.model_dump(mode="json", exclude_defaults=True)
    [job] = kind.request(by, [{"kind": "selftest", "selftest": {"node": node_named(name).name, **options}}])
    return Status(201, get_job(request, job.pk))


@router.get("/nodes/{name}/selftests", response=responses(schemas.Page[schemas.Selftest]))
def list_selftests(request: HttpRequest, name: str, query: Query[ResultPaging]) -> dict[str, Any]:
    """Newest first."""
    return query.page(node_named(name).selftests.filter(**query.filters), selftests.show, newest_first=True)


@router.post("/nodes/{name}/link-tests", response=responses(schemas.Page[schemas.Job], 201))
def start_link_tests(
    request: HttpRequest, name: str, body: LinkTestRequest = _ALL_PEERS
) -> Status[dict[str, Any]]:
    """Queue a link test with each peer. They take no cards, and run one after another."""
    by, node = admin(request), node_named(name)
    options = body.model_dump(mode="json", exclude_defaults=True, exclude={"peers"})
    pairs = [[node.name, peer.name] for peer in _peers_of(node, body.peers)]
    jobs = kind.request(by, [{"kind": "link_test", "link_test": {"nodes": one, **options}} for one in pairs])
    return Status(201, {"items": [get_job(request, job.pk) for job in jobs], "next": None})


def _peers_of(node: Node, names: list[str]) -> list[Node]:
    named = list(dict.fromkeys(map(node_named, names)))
    if node in named:
        raise InvalidInput(("peers", f"names {node} itself; name other nodes"))
    peers = named or [
        view.node for view in load_fleet() if view.node != node and not reservations.why_untestable(view)
    ]
    if not peers:
        raise InvalidInput(("peers", "no other node is online with an up-to-date worker; add or upgrade one"))
    if len(peers) > MOST_PEERS:
        raise InvalidInput(("peers", f"the fleet has {len(peers)} other nodes; name up to {MOST_PEERS}"))
    return peers


@router.get("/nodes/{name}/link-tests", response=responses(schemas.Page[schemas.LinkTest]))
def list_link_tests(request: HttpRequest, name: str, query: Query[LinkPaging]) -> dict[str, Any]:
    """Each direction of the tests from and to the node, newest first."""
    found = links.of_node(node_named(name), query.latest).filter(**query.filters)
    return query.page(found, links.show, newest_first=True)
