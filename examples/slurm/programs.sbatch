#!/bin/bash
# Two programs in one MPI_COMM_WORLD:  sbatch programs.sbatch ./coordinator ./worker
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

prun --tag-output -n 1 "$1" : -n $((SLURM_NTASKS - 1)) "$2"
