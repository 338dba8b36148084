"""Telling from a job's exit code and last output why it failed."""

import re
import signal

_CUDA_OOM = re.compile(
    rb"CUDA out of memory|CUDA error: out of memory|cuda\.OutOfMemoryError|torch\.OutOfMemoryError"
    rb"|CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|CU(BLAS|DNN)_STATUS_ALLOC_FAILED"
    rb"|RESOURCE_EXHAUSTED: Out of memory|OOM when allocating tensor[^\n]*GPU"
)
_HOST_OOM = re.compile(
    rb"\b(_Array)?MemoryError\b|std::bad_alloc|DefaultCPUAllocator: (can't allocate|not enough) memory"
    rb"|Cannot allocate memory"
)
_TRACEBACK = b"Traceback (most recent call last)"
_EXCEPTION_LINE = re.compile(r"^(\[rank\d+\]: )?[\w.]*(Error|Exception)\b")
_OF_A_LAUNCHER = re.compile(r"ChildFailedError|SignalException|^subprocess\.CalledProcessError: .*\.py\b")


def classify(exit_code: int, recent_output: bytes, host_killed: bool) -> tuple[str, str]:
    """Return the reason and a sentence about it, for a job that ended by itself."""
    if exit_code == 0:
        return "completed", ""
    final_output = _final_output(recent_output)
    if _CUDA_OOM.search(final_output):
        return "cuda_out_of_memory", "It ran out of GPU memory. Ask for more vram, or use a smaller batch."
    if _HOST_OOM.search(final_output) or (host_killed and exit_code == 128 + signal.SIGKILL):
        return "host_out_of_memory", "The host ran out of memory. Set resources.ram to what the job needs."
    if exit_code - 128 in set(signal.Signals):
        return "exit_code", f"It exited with code {exit_code} ({signal.Signals(exit_code - 128).name})."
    lines = [line.strip() for line in re.split(r"[\r\n]", recent_output.decode(errors="replace"))]
    # A launcher's own exception follows the script's, and says only that the script failed.
    raised = [line for line in reversed(lines) if _EXCEPTION_LINE.match(line)]
    said = min(raised, key=lambda line: bool(_OF_A_LAUNCHER.search(line)), default="")
    return "exit_code", f"It exited with code {exit_code}" + (f": {said[:500]}" if said else ".")


def _final_output(output: bytes) -> bytes:
    """Return the output from the last traceback on: an error that the job survived is not the cause."""
    if b"ChildFailedError" in output:
        return output  # torchrun's own traceback follows that of the rank that failed.
    start = output.rfind(_TRACEBACK)
    return output[start:] if start >= 0 else b"\n".join(output.splitlines()[-20:])
