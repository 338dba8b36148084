"""What differs between kinds of job on a worker. Each kind is the module of its name, with a `KIND` in it."""

import importlib
import pkgutil

from worker.kinds.base import Kind

# All load now, so that a worker which runs on through an upgrade never mixes two versions.
_KINDS: dict[str, Kind] = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").KIND
    for module in pkgutil.iter_modules(__path__)
    if module.name != "base"
}


def named(name: str) -> Kind:
    return _KINDS[name]
