#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --nodes=1
#SBATCH --gpus-per-task=1
. ./show.sh
srun printenv CUDA_VISIBLE_DEVICES | sort -u | grep -vc ,
