"""The interface that each make of GPU implements on a worker."""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from uuid import UUID

from gpufleet.checks import Check
from gpufleet.wire import CardReading, Order, Training


@dataclass(frozen=True)
class Cards:
    cards: list[CardReading] | None
    """None while the driver can't list them."""
    driver: str = ""
    problem: str = ""
    withheld: tuple[str, ...] = ()
    """The UUIDs of the host's other cards, which this worker does not offer."""


def installed_trainer() -> Training:
    """Say whether the trainer's libraries are installed, without importing any."""
    missing = [name for name in ("torch", "transformers", "peft") if not importlib.util.find_spec(name)]
    if not missing:
        return Training()
    remedy = 'Run the command from "Add a node" with --torch auto, or install gpufleet with its train extra.'
    return Training(problem=f"{missing[0]} is not installed", remedy=remedy)


class DeviceProvider(ABC):
    """A host's cards. Where a method takes `cards`, they are those of one job, and may be none."""

    @abstractmethod
    def read(self) -> Cards:
        """Return the latest reading of every card. Only the first call may wait on a slow driver."""

    def training(self) -> Training:
        """Return what is known of where the trainer can run. This never waits."""
        return installed_trainer()

    @abstractmethod
    def attribute(
        self, card: CardReading, supervisors: Mapping[int, UUID], running: Mapping[UUID, Order]
    ) -> CardReading:
        """Return the reading with each process's launch or owner. `supervisors` maps pids to launches."""

    @abstractmethod
    def job_variables(self, cards: list[CardReading]) -> dict[str, str]:
        """Return the variables that keep a job on its own cards."""

    def share_variables(self, order: Order, cards: list[CardReading]) -> dict[str, str]:
        """Return the variables that cap a job outside a container at its share of each card."""
        return {}

    @abstractmethod
    def container_arguments(self, engine: str, cards: list[CardReading]) -> list[str]:
        """Return the options of `run` that give a container its cards. `engine` is docker or podman."""

    @abstractmethod
    def container_variables(self, cards: list[CardReading]) -> dict[str, str]:
        """Return the variables that override `job_variables` inside a container."""

    @abstractmethod
    def checks(self) -> list[Check]:
        """Check the driver and its libraries, for `gpufleet doctor`."""
