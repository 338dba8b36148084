"""Downloads adapters from the control plane, and keeps the recently used ones on disk."""

import contextlib
import shutil
import tempfile
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import httpx2

from gpufleet.connection import ApiError, Connection, send
from gpufleet.errors import UserError

from ..adapters import files
from ..adapters.data import TEMPLATE_FILE
from ..errors import TrainingError
from .errors import RequestError, unloadable
from .prompts import Prompter

MAX_KEPT = 32


@dataclass(frozen=True)
class Adapter:
    id: int
    folder: Path
    prompter: Prompter


@dataclass
class _Entry:
    adapter: Adapter | None = None
    users: int = 0
    downloading: threading.Lock = field(default_factory=threading.Lock)


class AdapterStore:
    def __init__(self, connection: Connection, root: Path, prompter_for: Callable[[Path], Prompter]) -> None:
        self._connection, self._root, self._prompter_for = connection, root, prompter_for
        self._entries: OrderedDict[int, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def using(self, adapter_id: int) -> Iterator[Adapter]:
        """Yield an adapter whose files stay until the block ends. Its first user downloads it."""
        with self._lock:
            entry = self._entries.setdefault(adapter_id, _Entry())
            self._entries.move_to_end(adapter_id)
            entry.users += 1
        try:
            with entry.downloading:
                entry.adapter = entry.adapter or self._fetch(adapter_id)
            yield entry.adapter
        finally:
            with self._lock:
                entry.users -= 1
                self._trim()

    def _trim(self) -> None:
        for adapter_id, entry in list(self._entries.items()):
            if not entry.users and (not entry.adapter or len(self._entries) > MAX_KEPT):
                del self._entries[adapter_id]
                shutil.rmtree(self._root / str(adapter_id), ignore_errors=True)

    def _fetch(self, adapter_id: int) -> Adapter:
        folder = self._root / str(adapter_id)
        try:
            self._download(adapter_id, folder)
            return Adapter(adapter_id, folder, self._prompter_for(folder))
        except (UserError, httpx2.HTTPError) as error:
            is_gone = isinstance(error, ApiError) and error.status in (403, 404)
            code, status = ("model_not_found", 404) if is_gone else ("adapter_not_loaded", 503)
            message = f"Adapter {adapter_id} can't be downloaded: {error}"
            raise RequestError(message, "model", code, status) from None
        except (zipfile.BadZipFile, KeyError, ValueError, OSError, TrainingError) as error:
            raise unloadable(adapter_id, error) from None

    def _download(self, adapter_id: int, folder: Path) -> None:
        with self._connection.open() as http, tempfile.TemporaryFile(dir=self._root) as packed:
            request = http.build_request("GET", f"/adapters/{adapter_id}/download")
            with contextlib.closing(send(http, request, stream=True)) as response:
                packed.writelines(response.iter_bytes())
            with zipfile.ZipFile(packed) as archive:
                optional = {files.SUMMARY, TEMPLATE_FILE}.intersection(archive.namelist())
                archive.extractall(folder, [files.CONFIG, files.WEIGHTS, *optional])
