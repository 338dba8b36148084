"""Recognises running out of memory, which only torch's allocator for cards raises as an error of its own."""

import torch

# As said by CUDA, by cuBLAS when it makes its workspace, and by torch's allocator for the CPU.
_SIGNS = ("CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "can't allocate memory")


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)
