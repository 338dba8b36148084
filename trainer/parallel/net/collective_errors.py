"""Reads the errors of NCCL and gloo, to tell a fault on this host from the loss of a peer."""

import re

# A new group would fail in the same way. The first that matches counts.
_REMEDIES = {
    r"out of memory|cuda malloc|CUDA calloc": (
        "NCCL ran out of memory on the card, where it needs some hundred MiB of its own. "
        "Lower the batch size, or ask for more VRAM."
    ),
    r"shared memory segment|/dev/shm/nccl": (
        "NCCL could not get shared memory. Free or enlarge /dev/shm on this host, or set NCCL_SHM_DISABLE=1."
    ),
    r"ibv_(reg_mr|create_cq|create_qp)": (
        "NCCL could not lock memory for InfiniBand. Run gpufleet doctor there, or set NCCL_IB_DISABLE=1."
    ),
    r"Too many open files": "The collective ran out of open files. Run gpufleet doctor on this host.",
    r"Duplicate GPU detected": (
        "Two ranks are on one card, which NCCL refuses. Give each its own, or set ddp.backend to server."
    ),
    r"no socket interface found|Unable to find address for": (
        "The collective found no network interface. Check the node's address, and any NCCL_SOCKET_IFNAME or "
        "GLOO_SOCKET_IFNAME in the job's env."
    ),
    r"ncclUnhandledCudaError|CUDA error": (
        "A CUDA call failed on this rank's card. Run gpufleet selftest there; NCCL_DEBUG=INFO logs more."
    ),
}


def cause_of(error: Exception) -> str:
    """Return an error in one line. NCCL's first line only names the call; its last has the cause."""
    text = str(error).partition("Exception raised from")[0]
    text = " ".join(re.sub(r"NCCL error in: \S+", "NCCL error:", text).split())
    return text if len(text) <= 700 else f"{text[:300]} ... {text[-400:]}"


def local_remedy(cause: str) -> str:
    """Say what to do about a fault of this host's own. Return nothing if a peer may be the cause."""
    return next((remedy for sign, remedy in _REMEDIES.items() if re.search(sign, cause, re.IGNORECASE)), "")
