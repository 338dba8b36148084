#!/bin/bash
# submit: for part in 1 2 3; do sbatch singleton.sbatch $part; done
#SBATCH --job-name=in-turn
#SBATCH --dependency=singleton
#SBATCH --output=/dev/null
sleep 1
echo "part $1" >> progress.txt
