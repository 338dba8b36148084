"""Which rank this process is, and where its peers are, as the worker's variables tell it."""

import os
import secrets
import socket
from dataclasses import dataclass, field

import torch

from ..errors import TrainingError


@dataclass(frozen=True)
class RankInfo:
    key: str = field(repr=False)
    address: str = "127.0.0.1"
    port: int = 0
    node: int = 0
    nodes: int = 1
    per_node: int = 1
    local_rank: int = 0
    name: str = "localhost"
    first_names: tuple[str, ...] = ()

    @property
    def rank(self) -> int:
        return self.node * self.per_node + self.local_rank

    @property
    def is_replacement(self) -> bool:
        return self.node >= self.nodes

    def name_of(self, node: int) -> str:
        return self.first_names[node] if node < len(self.first_names) else f"number {node}"


def read_rank_info(default_per_node: int) -> RankInfo:
    """Describe this node's first rank from the environment. With no variables set, the node is alone."""
    nodes, node = _number("NNODES", 1), _number("NODE_RANK", 0)
    if nodes > 1 or node:
        for name in ("MASTER_ADDR", "MASTER_PORT", "GPUFLEET_ATTEMPT_KEY"):
            if not os.environ.get(name):
                raise TrainingError(f"{name} is not set. Give it the same value on every node of the job.")
    name = os.environ.get("GPUFLEET_NODE") or socket.gethostname()
    names = os.environ.get("GPUFLEET_NODES") or (name if node == 0 else "")
    return RankInfo(
        key=os.environ.get("GPUFLEET_ATTEMPT_KEY") or secrets.token_hex(32),
        address=os.environ.get("MASTER_ADDR") or "127.0.0.1",
        port=_number("MASTER_PORT", 0),
        node=node,
        nodes=max(1, nodes),
        per_node=max(1, _number("PET_NPROC_PER_NODE", default_per_node)),
        name=name,
        first_names=tuple(filter(None, names.split(","))),
    )


def _number(name: str, default: int) -> int:
    text = os.environ.get(name) or str(default)
    if not text.isdecimal():
        raise TrainingError(f"{name} is {text!r:.40}. Set it to a whole number.")
    return int(text)


def visible_cards() -> list[str]:
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [card for card in cards if card.strip() not in ("", "-1")]


def claim_device(info: RankInfo) -> torch.device:
    """Make the rank's GPU the current one, take its share of the node's threads, and return its device."""
    if info.per_node > 1:
        torch.set_num_threads(max(1, torch.get_num_threads() // info.per_node))
    if os.environ.get("GPUFLEET_SIMULATED"):
        return torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", info.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device
    if visible_cards():
        raise TrainingError(
            f"The job has a card on {info.name}, but torch {torch.__version__} can't use it. "
            "Install a CUDA build of torch that fits the driver."
        )
    return torch.device("cpu")


def card_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return "CPU (simulated card)" if os.environ.get("GPUFLEET_SIMULATED") else "CPU"
