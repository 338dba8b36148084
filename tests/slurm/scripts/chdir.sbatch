#!/bin/bash
#SBATCH --chdir=logs
#SBATCH --output=here.txt
#SBATCH --input=../settings.txt
basename "$PWD"
cat
