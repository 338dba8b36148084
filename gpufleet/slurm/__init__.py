"""Reading Slurm's options and batch scripts. Jobs run these as `srun`, so they need no library."""
