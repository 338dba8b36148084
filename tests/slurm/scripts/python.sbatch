#!/usr/bin/env python3
#SBATCH --cpus-per-task=2
#SBATCH --array=4
import os

print({name: os.environ[f"SLURM_{name}"] for name in ("CPUS_PER_TASK", "ARRAY_TASK_ID")})
