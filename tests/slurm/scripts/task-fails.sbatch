#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=3
srun bash -c 'exit $((SLURM_PROCID * 2))' 2> /dev/null
echo "highest: $?"
srun --kill-on-bad-exit=1 bash -c '[ $SLURM_PROCID = 0 ] && sleep 2 && exit 1; sleep 40 && echo survived' 2> /dev/null || echo stopped
srun -n 9 true 2> /dev/null || echo "too many"
srun no-such-program 2> /dev/null
