#!/bin/bash
#SBATCH --nodes=1
#SBATCH --ntasks=2
#SBATCH --gres=gpu:2
for i in 1 2 3 4; do
    srun --quiet --exact -n 1 --gres=gpu:1 --mem=50 bash -c \
        'mkdir busy-$CUDA_VISIBLE_DEVICES && sleep 0.5 && rmdir busy-$CUDA_VISIBLE_DEVICES && echo alone' &
done
wait
