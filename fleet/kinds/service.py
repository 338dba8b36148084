"""A service: its owner's command, which listens on $PORT."""

from fleet.services.kind import PortKind


class Kind(PortKind):
    pass
