#!/bin/bash
#SBATCH --time=1
#SBATCH --signal=B:USR1@50
trap 'echo "saving before the limit"; exit 0' USR1
sleep 600 &
wait
