#!/bin/bash
# submit: a=$(sbatch pipeline.sbatch a); b=$(sbatch -d afterok:$a pipeline.sbatch b); sbatch --dependency=afterok:$b pipeline.sbatch c
#SBATCH --output=/dev/null
echo "$1, after: $(ls stage-* 2> /dev/null | paste -sd' ')" > next && mv next "stage-$1"
