#!/bin/bash
#SBATCH -a 1,3
read -r lr seed < <(sed -n "${SLURM_ARRAY_TASK_ID}p" settings.txt)
names=(none small medium large)
mkdir -p results && echo "$lr $seed" > "results/${names[$SLURM_ARRAY_TASK_ID]}"
