#!/bin/bash
#SBATCH --exclude=birch
test "$SLURMD_NODENAME" = cedar && echo "kept off"
