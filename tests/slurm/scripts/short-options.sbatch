#!/bin/bash
#SBATCH -J short
#SBATCH -N1 -n 2
#SBATCH -c 2
#SBATCH -t 5
#SBATCH -p gpu
#SBATCH -G 2
#SBATCH -o out.%j
#SBATCH -e err.%j
. ./show.sh
