#!/bin/bash
#SBATCH --array=1-7:3
#SBATCH --output=task-%3a.txt
. ./show.sh
