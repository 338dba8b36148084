"""Settings that must be made before torch is imported."""

import contextlib
import gc
import os
from collections.abc import Iterator


@contextlib.contextmanager
def prepare() -> Iterator[None]:
    """Import torch and transformers inside this."""
    # By default OpenMP's threads spin while they wait for each other. On a host where one of them must
    # share its core, that makes a step many times slower.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    # Passes of ever-changing shapes would otherwise fragment a card's memory.
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # The imports make millions of objects and no garbage, so looking for some only costs time.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
