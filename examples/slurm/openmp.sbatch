#!/bin/bash
# MPI with OpenMP threads:  sbatch openmp.sbatch ./app ARGUMENTS
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=10

# Each rank is bound to the CPUs of one task, and OpenMP pins a thread to each of them.
export OMP_NUM_THREADS=$SLURM_CPUS_PER_TASK OMP_PLACES=threads OMP_PROC_BIND=close
prun --report-bindings "$@"
