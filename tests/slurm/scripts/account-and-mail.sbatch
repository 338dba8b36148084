#!/bin/bash
#SBATCH --account=vision
#SBATCH --mail-type=END,FAIL
#SBATCH --nice=100
#SBATCH --no-requeue
#SBATCH --comment="a first try"
echo "$SLURM_JOB_ACCOUNT"
