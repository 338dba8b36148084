#!/bin/bash
#SBATCH --output=settings.txt
#SBATCH --open-mode=append
echo "one more line"
