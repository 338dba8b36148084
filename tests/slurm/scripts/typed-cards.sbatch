#!/bin/bash
#SBATCH --gres=gpu:a100:2
#SBATCH --cpus-per-gpu=2
#SBATCH --mem-per-gpu=300M
#SBATCH --constraint=fast
#SBATCH --time=0-1
. ./show.sh
