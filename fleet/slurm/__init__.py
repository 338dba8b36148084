"""Turning a Slurm batch script into a job."""
