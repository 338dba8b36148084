"""NVIDIA's GPUs, through NVML and MPS."""
