#!/bin/bash
# submit: LR=0.3 UNUSED=1 sbatch --export=ALL,SEED=7 exported.sbatch
echo "$LR $SEED"
srun printenv LR SEED
