"""Looking for the paths of named data sets on this host."""

import os
import threading

from worker.supervisor.folder import now_s

LOOK_EVERY_S = 15.0


def is_absent(path: str) -> bool:
    """Tell whether a path is missing. One that the worker may not look at, as root on NFS, is not."""
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return False


class DataPaths:
    """Looks on a thread of its own, so that a hung mount never holds up a sync."""

    def __init__(self) -> None:
        self.found: dict[str, bool] = {}
        self._due_s = 0.0
        self._looking = threading.Thread()

    def want(self, paths: list[str]) -> None:
        is_due = set(paths) != set(self.found) or (paths and now_s() > self._due_s)
        if is_due and not self._looking.is_alive():
            self._due_s = now_s() + LOOK_EVERY_S
            self._looking = threading.Thread(target=self._look, args=[paths], name="data paths", daemon=True)
            self._looking.start()

    def _look(self, paths: list[str]) -> None:
        self.found = {path: not is_absent(path) for path in paths}
