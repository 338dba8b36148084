#!/bin/bash
#SBATCH -N 2
mkdir -p parts && echo 10 > factor && touch scratch && srun test -e scratch && rm scratch
srun bash -c 'test ! -e scratch && echo $(( $(cat factor) * (SLURM_NODEID + 1) )) > parts/$SLURM_NODEID'
cat parts/*
srun --label bash -c 'cat parts/* | paste -sd+' | sort
