#!/bin/bash
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --cpus-per-task=2
#SBATCH --gpus-per-node=2
#SBATCH --mem=1G
. ./show.sh
scontrol show hostnames "$SLURM_JOB_NODELIST" | wc -l
export NOTE="from the script" PATH="$PWD/tools:$PATH"
srun --cpus-per-task=2 bash -c '{ . ./show.sh; echo "$NOTE"; echo "${PATH%%:*}" | grep -c "^$PWD/"; } > task-$SLURM_PROCID'
