#!/bin/bash
# submit: all=$(sbatch --array=1-3 gather-an-array.sbatch); sbatch --dependency=afterany:$all gather-an-array.sbatch
if [ -n "$SLURM_ARRAY_TASK_ID" ]; then
    echo "$((SLURM_ARRAY_TASK_ID ** 2))" > "square-$SLURM_ARRAY_TASK_ID"
    exit "$((SLURM_ARRAY_TASK_ID == 2))"
fi
cat square-*
