"""Programs of gpufleet's that run as processes of a job, under its account and within its limits."""
