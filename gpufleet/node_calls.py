"""The part of the Python client that reads and sets nodes, and reports their use."""

from datetime import date
from typing import Literal

from gpufleet import schemas
from gpufleet.session import Session


class NodeCalls(Session):
    def nodes(self) -> list[schemas.Node]:
        return list(self.items(schemas.Node, "/nodes"))

    def usage(
        self,
        by: Literal["user", "project", "day"] = "user",
        *,
        since: date | None = None,
        until: date | None = None,
        user: str | None = None,
        project: str | None = None,
    ) -> schemas.Usage:
        params = {"by": by, "since": since, "until": until, "user": user, "project": project}
        return self.call(schemas.Usage, "GET", "/usage", params=params)
