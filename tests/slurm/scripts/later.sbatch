#!/bin/bash
#SBATCH --begin=now+3
echo started
