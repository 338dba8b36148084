"""A model's safetensors files, mapped into memory and checked."""

import json
import mmap
import os
import warnings
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

from ...errors import TrainingError
from ..architectures import damaged

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I64": torch.int64,
    "I32": torch.int32,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class NotInSafetensors(TrainingError):
    pass


class WeightFile:
    def __init__(self, path: Path) -> None:
        """Map a file. Raise SafetensorError if it is not as long as its header says."""
        with safetensors.safe_open(path, "numpy"):
            pass
        self._file = path.open("rb")
        self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings(action="ignore"):  # torch warns that it is read-only.
            self._bytes = torch.frombuffer(self._map, dtype=torch.uint8)
        self.path, self.size = path, len(self._map)
        self._changed_ns = os.fstat(self._file.fileno()).st_mtime_ns

    def tensors(self) -> dict[str, Tensor]:
        """Return views of the file's tensors. Nothing is read until one is used."""
        start = 8 + int.from_bytes(self._map[:8], "little")
        header = json.loads(self._map[8:start])
        header.pop("__metadata__", None)
        found = {}
        for name, entry in header.items():
            if entry["dtype"] not in _DTYPES:
                raise TrainingError(
                    f"adapter.base_model: its {name} is of type {entry['dtype']}, which can't be streamed or "
                    "sharded. Use a version of the model in bf16."
                )
            begin, end = (start + offset for offset in entry["data_offsets"])
            with warnings.catch_warnings(action="ignore"):
                flat = torch.frombuffer(memoryview(self._map)[begin:end], dtype=_DTYPES[entry["dtype"]])
            found[name] = flat.view(entry["shape"])
        return found

    def check_unchanged(self) -> None:
        """Raise if the file was written to, as training would go on over another base or end with SIGBUS."""
        now = os.fstat(self._file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.size, self._changed_ns):
            raise TrainingError(
                f"adapter.base_model: {self.path} was changed while its weights were being streamed. "
                "Run the job again, and leave the model's files alone until it ends."
            )

    def give_back(self, view: Tensor, from_cache_too: bool) -> None:
        """Take a view's pages out of this process, and perhaps out of the page cache too."""
        begin = view.data_ptr() - self._bytes.data_ptr()
        end = begin + (span(view) + 1) * view.itemsize
        # The kernel maps and caches neighbouring pages too, up to a huge page's worth.
        first = begin - begin % 2**21
        length = min(self.size, end + 2**21) - first
        self._map.madvise(mmap.MADV_DONTNEED, first, length)
        if from_cache_too:
            os.posix_fadvise(self._file.fileno(), first, end - first, os.POSIX_FADV_DONTNEED)


def span(view: Tensor) -> int:
    """Return how many values a view's last one lies past its first, in their storage."""
    return sum((size - 1) * stride for size, stride in zip(view.shape, view.stride(), strict=True))


def open_files(name: str, options: dict[str, Any]) -> list[WeightFile]:
    """Open a model's files, after downloading those that this host lacks."""

    def located(file_name: str) -> Path:
        where = {key: options[key] for key in ("revision", "local_files_only")}
        return Path(cached_file(name, file_name, **where) or file_name)

    try:
        paths = [located(SAFE_WEIGHTS_NAME)]
    except OSError:
        try:
            index = json.loads(located(SAFE_WEIGHTS_INDEX_NAME).read_bytes())
        except OSError:
            raise NotInSafetensors(
                f"adapter.base_model: no safetensors files of {name} were found, and its weights can be "
                "streamed or sharded only from those. Save it with save_pretrained, or use a larger card."
            ) from None
        paths = [located(one) for one in sorted(set(index["weight_map"].values()))]
    files = []
    for path in paths:
        try:
            files.append(WeightFile(path))
        except safetensors.SafetensorError as error:
            raise damaged(name, f"{path.name}: {error}") from None
    return files
