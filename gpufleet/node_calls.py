"""The part of the Python client that reads and sets nodes, and reports their use."""

from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Literal
from urllib.parse import quote

from gpufleet import schemas
from gpufleet.inventory.schema import labels_text
from gpufleet.session import Session

Which = str | Sequence[str] | Mapping[str, str]
"""A node's name, several names, the labels that the nodes must have, or "*" for every node."""


def _selection(which: Which) -> dict[str, Any]:
    if which == "*":
        return {"all": True}
    if isinstance(which, Mapping):
        return {"with_labels": dict(which)}
    return {"nodes": [which] if isinstance(which, str) else list(which)}


class NodeCalls(Session):
    def nodes(self, labels: Mapping[str, str] | None = None) -> list[schemas.Node]:
        """List the nodes, or those that have all of these labels."""
        return list(self.items(schemas.Node, "/nodes", label=labels_text(labels) if labels else None))

    def node(self, name: str) -> schemas.Node:
        return self.call(schemas.Node, "GET", f"/nodes/{quote(name, safe='')}")

    def set_nodes(self, which: Which, /, **settings: Any) -> list[schemas.Node]:
        """Change settings, named as in `PATCH /nodes/{name}`, on all of the nodes or none. None clears."""
        return self.call(schemas.NodeOutcomes, "PATCH", "/nodes", json=settings | _selection(which)).nodes

    def cordon(self, which: Which, reason: str, gpu: int | None = None) -> list[schemas.Node]:
        return self._operate("cordon", which, reason=reason, gpu=gpu)

    def uncordon(self, which: Which, gpu: int | None = None, cards: bool | None = None) -> list[schemas.Node]:
        return self._operate("uncordon", which, gpu=gpu, cards=cards)

    def drain(self, which: Which, reason: str, deadline: str) -> list[schemas.Node]:
        """Cordon the nodes, and stop the jobs that still run after `deadline`, such as "2h"."""
        return self._operate("drain", which, reason=reason, deadline=deadline)

    def revoke_nodes(self, which: Which) -> list[schemas.Node]:
        return self._operate("revoke", which)

    def declare_dead(self, which: Which) -> list[schemas.Node]:
        return self._operate("declare-dead", which)

    def retire_nodes(self, which: Which) -> list[schemas.Node]:
        return self._operate("retire", which)

    def upgrade_nodes(self, which: Which, reinstall: bool = False) -> list[schemas.Node]:
        """Put workers in line for an upgrade to the server's version. Follow it by each node's `upgrade`."""
        return self._operate("upgrade", which, reinstall=reinstall)

    def cancel_upgrades(self, which: Which) -> list[schemas.Node]:
        return self._operate("cancel-upgrade", which)

    def join_token(self, uses: int = 1, expires_in: str = "24h") -> schemas.JoinToken:
        """Make a token with which hosts enrol. Its `command` is the line to run on each."""
        return self.call(
            schemas.JoinToken, "POST", "/join-tokens", json={"uses": uses, "expires_in": expires_in}
        )

    def _operate(self, action: str, which: Which, **body: Any) -> list[schemas.Node]:
        path = f"/node-actions/{action}"
        return self.call(schemas.NodeOutcomes, "POST", path, json=body | _selection(which)).nodes

    def alerts(self) -> list[schemas.Alert]:
        """List what needs attention."""
        return self.call(schemas.Alerts, "GET", "/alerts").items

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

    def energy_price(self) -> schemas.EnergyPrice:
        return self.call(schemas.EnergyPrice, "GET", "/energy-price")

    def set_energy_price(self, price_per_kwh: float | str | None, currency: str = "") -> schemas.EnergyPrice:
        """Set the price at which reports cost all energy, or with None remove it."""
        body = {"price_per_kwh": price_per_kwh, "currency": currency}
        return self.call(schemas.EnergyPrice, "PUT", "/energy-price", json=body)
