"""Running a Slurm batch script, with `srun` and `scontrol` for it to call. All this runs as the job."""
