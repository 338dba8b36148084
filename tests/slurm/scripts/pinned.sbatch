#!/bin/bash
#SBATCH --nodelist=cedar
test "$SLURM_JOB_NODELIST" = cedar && echo pinned
