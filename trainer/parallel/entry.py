"""Loads the user's `build` function, so that the user's own modules take precedence over ours."""

import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import TrainingError

# Names that this distribution installs, and that research code often has too.
_COMMON_NAMES = ("trainer", "scheduler", "worker", "fleet")


def load_entry(entry: str) -> Callable[..., Any]:
    """Import `path/file.py:function` or `package.module:function` from the working directory."""
    where, _, name = entry.rpartition(":")
    folders = [str(Path.cwd())]
    if where.endswith(".py"):
        path = Path(where).absolute()
        if not path.is_file():
            raise TrainingError(f"ddp.entry: there is no {where} in the job's folder. Check code and entry.")
        folders.insert(0, str(path.parent))
    _give_way_to(folders)
    module = _import_file(path) if where.endswith(".py") else _import_module(where)
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise TrainingError(f"ddp.entry: {where} has no function {name}. Define {name}(params) there.")
    return function


def _give_way_to(folders: list[str]) -> None:
    """Put `folders` first on the path, and unregister our loaded packages whose names they use."""
    sys.path[:0] = folders
    for name in _COMMON_NAMES:
        if spec := importlib.machinery.PathFinder.find_spec(name, folders):
            for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                del sys.modules[loaded]
            if spec.origin is None:
                # A folder with no __init__.py would lose to an installed package, wherever it is on the path.
                spec.submodule_search_locations = list(spec.submodule_search_locations or ())
                sys.modules[name] = importlib.util.module_from_spec(spec)
                # `inspect` remembers our file under this name, and would fail on finding None in its place.
                vars(sys.modules[name]).pop("__file__", None)


def _import_file(path: Path) -> object:
    # A file may share its name with a module that is in use, such as code.py.
    name = f"_entry_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_module(name: str) -> object:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise TrainingError(f"ddp.entry: there is no module {name}. Check code and entry.") from None
