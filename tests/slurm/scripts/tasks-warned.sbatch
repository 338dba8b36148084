#!/bin/bash
#SBATCH --time=00:01:00
#SBATCH --signal=SIGUSR2@50
#SBATCH --nodes=2
srun bash -c 'trap "echo warned; exit 0" USR2; while true; do sleep 0.2 & wait; done' 2> /dev/null
echo "the script was not"
