#!/bin/bash
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --output=runs.txt
#SBATCH --error=/dev/null
echo "restart ${SLURM_RESTART_COUNT:-0}, saved: $(cat saved 2> /dev/null)"
if [ ! -e saved ]; then
    echo 40 > saved
    scontrol requeue "$SLURM_JOB_ID"
    sleep 600
fi
