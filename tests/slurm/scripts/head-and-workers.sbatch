#!/bin/bash
#SBATCH --nodes=2
#SBATCH --tasks-per-node=1
IFS=, read -r head worker <<< "$SLURM_JOB_NODELIST"
srun -N 1 -n 1 -w "$head" bash -c "test \$SLURMD_NODENAME = $head && echo head > head.txt" &
srun -N 1 -n 1 -w "$worker" bash -c "test \$SLURMD_NODENAME = $worker && echo worker > worker.txt" &
wait
cat head.txt worker.txt
