"""Naming why one node could not reach another, from what the two ends of a link test saw."""

from typing import Literal

from django.conf import settings
from pydantic import BaseModel, ConfigDict, Field

from gpufleet.schemas.diagnostics import LinkFailure
from gpufleet.wire import Short


class Failure(BaseModel):
    what: Literal["refused", "timeout", "forbidden", "no_host", "no_route", "no_name", "stranger", "stalled"]
    address: Short
    port: int
    is_own: bool = Field(False, description="The address belongs to the node that dialled.")
    is_picked: bool = Field(False, description="The port is the one that the kernel picked.")


class Dialled(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    address: Short
    port: int = Field(ge=0, le=65535)
    latency_ms: float | None = None
    mbit_per_s: float | None = None
    failure: Failure | None = None


class Listened(BaseModel):
    interface: Short
    has_address: bool
    addresses: list[Short]
    error: Short = Field("", description="Why it could not open the attempt's port.")


def explain(failure: Failure, listened: Listened, source: str, target: str) -> tuple[LinkFailure, str]:
    """Return the cause of a failure, and sentences that give it and its remedy."""
    where = f"{failure.address} port {failure.port}"
    if listened.error:
        remedy = "End what holds it, or move GPUFLEET_GANG_PORTS."
        return "port_in_use", f"{target} could not open port {failure.port}: {listened.error}. {remedy}"
    if failure.what == "stalled":
        remedy = "Check that both nodes, and the switches between them, have the same MTU."
        return "stalled", f"{source} connected to {where}, but a transfer stopped. {remedy}"
    if wrong := _wrong_with_address(failure, listened, source, target):
        its_own = f" It has {', '.join(listened.addresses[:6])}." * bool(listened.addresses)
        remedy = f"Start the worker on {target} with an --address that {source} can reach.{its_own}"
        return "wrong_address", f"{wrong}. {remedy}"
    if failure.is_picked:
        remedy = (
            "The attempt's port works, but NCCL and gloo also use ports that the kernel picks. Allow all "
            f"TCP from {source} to {target}, or give jobs ddp.backend: server."
        )
    else:
        ports = settings.GANG_PORTS
        remedy = f"Allow TCP from {source} to {target}, on ports {ports[0]}-{ports[-1]} at least."
    match failure.what:
        case "refused":
            return "refused", f"A firewall refused {source} at {where}, where {target} listened. {remedy}"
        case "timeout" | "forbidden":
            return "filtered", f"{source} got no answer from {where}: packets are dropped. {remedy}"
        case "no_host":
            why = "it is on another network, or a firewall rejects it"
            return "unreachable", f"{source} was told that {where} can't be reached: {why}. {remedy}"
    remedy = f"Add one, or start the worker on {target} with an --address on a network that both share."
    return "unreachable", f"{source} has no route to {failure.address}. {remedy}"


def _wrong_with_address(failure: Failure, listened: Listened, source: str, target: str) -> str:
    address = failure.address
    if failure.what == "no_name":
        return f"{source} can't resolve {address}"
    if failure.is_picked and not listened.interface:
        return f"No interface of {target} has its address, so gloo would give its peers {address}"
    if not (failure.is_picked or listened.has_address):
        return f"{target} does not have the address {address}"
    if failure.what == "stranger":
        return f"Something other than {target} answers at {address} port {failure.port}"
    if failure.is_own and failure.what == "refused":
        return f"On {source}, the address {address} leads to {source} itself"
    return ""
