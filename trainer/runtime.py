"""Settings that must be made before torch is imported."""

import contextlib
import ctypes
import gc
import logging
import os
from collections.abc import Iterator

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def give_back_freed_memory() -> None:
    """Undo `prepare`'s hoarding, for a process that must stay close to what its tensors take."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**22)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**20)
        ctypes.CDLL(None).malloc_trim(0)


@contextlib.contextmanager
def prepare() -> Iterator[None]:
    """Tune threads, the allocator and garbage collection. Import torch and transformers inside the block."""
    # By default OpenMP's threads spin for long while they wait for each other. On a host where one of them
    # must share its core, that makes a step many times slower; with no spinning, a tenth is lost on any host.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Each step would hand its activations back to the kernel, and fault them in again page by page.
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
    # Memory that is handed back, as beside a streamed base, is then faulted in by 2 MiB and not by 4 KiB.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # Passes of ever-changing shapes would otherwise fragment a card's memory.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # PEFT imports bitsandbytes, which warns that it can't fetch a kernel for inference that we don't use.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # The imports make millions of objects and no garbage, so looking for some only costs time.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
