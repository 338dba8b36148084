#!/bin/bash
echo "$SLURM_JOB_NAME, $SLURM_JOB_NUM_NODES node, $SLURM_CPUS_ON_NODE CPU, tasks: ${SLURM_NTASKS-unset}"
echo "to standard error" >&2
test "$SLURM_SUBMIT_DIR" = "$PWD" && test "$SLURM_JOB_ID" = "$SLURM_JOBID" && echo "in its folder"
