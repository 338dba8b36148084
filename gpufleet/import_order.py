"""Lets a job's own `trainer`, `worker`, `fleet` or `scheduler` folder win over our package of that name.

Python prefers a package to a folder with no `__init__.py`, wherever the two are on the path. The finder here
goes by the path's order alone, for these names only.

This file is installed as `_gpufleet_import_order`, and import_order.pth loads it whenever Python starts. It
therefore imports next to nothing, and not `gpufleet`.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

_NAMES = ("fleet", "scheduler", "trainer", "worker")


class PathOrderFinder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Find what precedes our package on the path. Return None to leave the import to Python."""
        if name not in _NAMES:
            return None
        earlier: list[str] = []
        for entry in map(str, sys.path):
            if _holds_our_package(entry, name):
                return PathFinder.find_spec(name, [entry] if _is_starting_our_program(entry) else earlier)
            # An editable install leaves a bare `fleet` folder beside this file, with the templates in it.
            if entry != os.path.dirname(__file__):
                earlier.append(entry)
        return None


def _holds_our_package(folder: str, name: str) -> bool:
    return all(os.path.isfile(os.path.join(folder, package, "__init__.py")) for package in (name, "gpufleet"))


def _is_starting_our_program(folder: str) -> bool:
    """Tell whether `python -P -m` is looking for a module of ours, which a job's PYTHONPATH must not hide."""
    # `sys.argv[0]` is "-m" only until the module has been found.
    if sys.argv[:1] != ["-m"] or sys.orig_argv[1:3] != ["-P", "-m"]:
        return False
    module = os.path.join(folder, *sys.orig_argv[3].split("."))
    return os.path.isfile(f"{module}.py") or os.path.isfile(os.path.join(module, "__main__.py"))


def install() -> None:
    if PathOrderFinder not in sys.meta_path:
        sys.meta_path.insert(0, PathOrderFinder)
