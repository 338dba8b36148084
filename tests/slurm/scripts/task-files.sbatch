#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=2
srun --output=step-%s-task-%t.out --error=errors-%t bash -c 'echo "out $SLURM_PROCID"; echo "err $SLURM_PROCID" >&2'
srun -o both.out echo same
