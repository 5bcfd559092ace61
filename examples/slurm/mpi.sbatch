#!/bin/bash
# An MPI program, built with any MPI:  sbatch mpi.sbatch ./app ARGUMENTS
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=10

# One rank for each task of the allocation.
exec prun "$@"
