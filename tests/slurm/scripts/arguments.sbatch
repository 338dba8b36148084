#!/bin/bash
# submit: sbatch arguments.sbatch --lr 0.1 "two words" '$HOME' -N2
#SBATCH --time=10:00
printf '[%s]\n' "$@"
