#!/bin/bash
# submit: sbatch -c 2 --wrap 'echo "$SLURM_JOB_NAME $SLURM_CPUS_PER_TASK"'; sbatch < wrap.sbatch
#SBATCH --job-name=piped --output=piped.txt
echo "$SLURM_JOB_NAME"
