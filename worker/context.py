"""What every launch on this host shares."""

import threading
from dataclasses import dataclass, field
from pathlib import Path

from worker.client import Server
from worker.host.containment import Parents
from worker.host.readings import Host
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

    @property
    def contact_file(self) -> Path:
        return self.home / "contact"

    @property
    def address(self) -> str:
        return self.settings.address or self.server.local_address()
