#!/bin/bash -e
#SBATCH --job-name=fails
echo before
(exit 3)
echo after
