#!/bin/bash

## A header, and a blank line above it.
#SBATCH --job-name="two words"   # quoted
#SBATCH --cpus-per-task 3        # no equals sign
##SBATCH --cpus-per-task=4
# SBATCH --mem=9G
#SBATCH	--mem=512
#SBATCH --ntasks-per-n=1         # shortened
  #SBATCH --gres=gpu:1
. ./show.sh
#SBATCH --array=0-9
