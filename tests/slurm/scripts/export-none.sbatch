#!/bin/bash
# submit: LR=0.3 sbatch export-none.sbatch
#SBATCH --export=NONE
echo "[$LR]"
