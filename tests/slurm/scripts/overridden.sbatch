#!/bin/bash
# submit: sbatch --cpus-per-task=3 -J typed --mem-per-cpu=100M overridden.sbatch
#SBATCH --cpus-per-task=1
#SBATCH --job-name=first
#SBATCH --job-name=second
#SBATCH --time=1-00:00:00
. ./show.sh
