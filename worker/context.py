"""What every launch on this host shares."""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from worker.client import Server
from worker.environments.engines import Engines, find_engine
from worker.host.containment import Parents
from worker.host.readings import Host
from worker.launch import env_vars
from worker.settings import Settings


@dataclass(frozen=True)
class Context:
    home: Path
    settings: Settings
    server: Server
    host: Host
    cgroups: Parents | None
    wake: threading.Event = field(default_factory=threading.Event)
    """Set to have the next sync sent at once."""

    @cached_property
    def engines(self) -> Engines:
        choice = self.settings.containers
        return Engines(
            choice, lambda one: find_engine(choice, one, env_vars.of_account(one), self.host.devices)
        )

    @property
    def contact_file(self) -> Path:
        return self.home / "contact"

    @property
    def address(self) -> str:
        return self.settings.address or self.server.local_address()
