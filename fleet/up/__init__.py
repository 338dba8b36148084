"""`gpufleet up`: the whole control plane in one process, with workers beside it."""
