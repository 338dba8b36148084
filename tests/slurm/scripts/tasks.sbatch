#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=4
#SBATCH --mem-per-cpu=100
srun bash -c '. ./show.sh > task-$SLURM_PROCID'
srun --label -n 2 echo hello | sort
echo shared | srun -n 2 cat
